//! Calls the service of a message's route.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Mutex;
use tokio::task::unconstrained;
use tower::{BoxError, Service, ServiceExt};

use crate::handler::function::{Inner, unready};
use crate::handler::message::Start;
use crate::handler::{Failure, HandlerService, Message, ProgramFault};
use crate::support::now;

type Running = BoxFuture<'static, Result<(), BoxError>>;

/// It is always ready, so that other routes' messages start while one route isn't.
pub(super) fn service(routes: Vec<Inner>) -> HandlerService {
    let routes = Vec::from_iter(routes.into_iter().map(|it| Arc::new(Mutex::new(it))));
    HandlerService::from_fn(move |message| {
        let Some(route) = routes.get(message.route_number()) else {
            let failure = Failure::retry("a layer passed on a message from another consumer");
            return Box::pin(std::future::ready(Err(failure.into())));
        };
        if let Some(running) = unconstrained(call(route, &message)).now_or_never() {
            return running;
        }
        message.set_start(Start::NotYet);
        let route = route.clone();
        Box::pin(async move {
            let running = call(&route, &message).await;
            message.set_start(Start::At(now()));
            running.await
        })
    })
}

async fn call(route: &Mutex<Inner>, message: &Message) -> Running {
    match route.lock().await.ready().await {
        Ok(service) => service.call(message.clone()),
        Err(error) => Box::pin(std::future::ready(Err(ProgramFault(unready(error)).into()))),
    }
}
