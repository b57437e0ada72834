//! From an async function to a tower service.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tower::util::BoxService;
use tower::{BoxError, Service, ServiceExt};

use super::failure::{boxed, describe, find_in};
use crate::handler::{FromMessage, Message, StateType};
use crate::model::{Error, ErrorKind};

/// What a handler returns: `Result<(), E>`, for any `E` that converts into a boxed error.
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    label = "not `Result<(), E>`",
    note = "return `Result<(), E>`, where `E` converts into `Box<dyn Error + Send + Sync>`, such as `anyhow::Result<()>`"
)]
pub trait HandlerResult {
    /// Boxes the error.
    fn into_result(self) -> Result<(), BoxError>;
}

#[diagnostic::do_not_recommend]
impl<E: Into<BoxError> + 'static> HandlerResult for Result<(), E> {
    fn into_result(self) -> Result<(), BoxError> {
        self.map_err(boxed)
    }
}

/// An async function or closure whose arguments, up to 12, are all [extractors](FromMessage), and
/// which returns a [`HandlerResult`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    note = "a handler is an async function that takes extractors and returns `Result<(), E>`",
    note = "put `#[dead_letter]` on it to see which part is wrong"
)]
pub trait Handler<Arguments>: Send + Sync + 'static {
    #[doc(hidden)]
    const TAKES_BATCH: bool = false;
    /// How many of its arguments are not the same for every message. A batch is one.
    #[doc(hidden)]
    const UNSHARED: usize = 0;

    /// Extracts the arguments and runs the function.
    fn call(&self, message: Message) -> BoxFuture<'static, Result<(), BoxError>>;

    /// The states that its arguments read.
    fn states() -> Vec<StateType>;
}

macro_rules! handlers {
    () => { handlers!(@one); };
    ($first:ident $($rest:ident)*) => { handlers!(@one $first $($rest)*); handlers!($($rest)*); };
    (@one $($argument:ident)*) => {
        impl<Function, Run, $($argument: FromMessage),*> Handler<($($argument,)*)> for Function
        where
            Function: Fn($($argument),*) -> Run + Send + Sync + 'static,
            Run: Future<Output: HandlerResult> + Send + 'static,
        {
            const TAKES_BATCH: bool = false $(|| $argument::IS_BATCH)*;
            const UNSHARED: usize = 0 $(+ !$argument::IS_SHARED as usize)*;

            fn call(&self, message: Message) -> BoxFuture<'static, Result<(), BoxError>> {
                let start = || Ok::<_, BoxError>(self($(message.extract::<$argument>()?),*));
                let started = start();
                // Classified here too, so that the layers around the handler see the decision.
                Box::pin(async move { started?.await.into_result().map_err(|error| message.context().classify(error)) })
            }

            fn states() -> Vec<StateType> {
                <[Vec<StateType>]>::concat(&[$($argument::states()),*])
            }
        }
    };
}

handlers!(A B C D E F G H I J K L);

/// A [`Handler`] as a tower `Service<Message>`, for use under a
/// [`DeadLetterLayer`](crate::DeadLetterLayer) of your own.
///
/// Give the layer each [`State`](crate::State) that the handler takes. Without one, the first call
/// fails with [`ErrorKind::Invalid`](crate::ErrorKind::Invalid), and its message goes back unharmed.
#[derive(Clone)]
pub struct HandlerService {
    call: Arc<dyn Fn(Message) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>,
    states: Arc<[StateType]>,
}

/// The program is at fault, so no message can run and none should be charged.
#[derive(Debug)]
pub(crate) struct ProgramFault(pub(crate) Error);

impl HandlerService {
    /// Wraps the handler.
    pub fn new<Arguments>(handler: impl Handler<Arguments>) -> Self {
        Self::of(handler)
    }

    pub(super) fn from_fn(
        call: impl Fn(Message) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            call: Arc::new(call),
            states: Arc::default(),
        }
    }

    fn of<Arguments, H: Handler<Arguments>>(handler: H) -> Self {
        Self {
            call: Arc::new(move |message| handler.call(message)),
            states: H::states().into(),
        }
    }
}

impl Service<Message> for HandlerService {
    type Response = ();
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<(), BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, message: Message) -> Self::Future {
        match (self.states.iter()).try_for_each(|state| state.check(message.context())) {
            Ok(()) => (self.call)(message),
            Err(error) => Box::pin(std::future::ready(Err(ProgramFault(error).into()))),
        }
    }
}

impl std::fmt::Debug for HandlerService {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HandlerService").finish_non_exhaustive()
    }
}

impl ProgramFault {
    pub(crate) fn find(error: &BoxError) -> Option<&Error> {
        find_in::<Self>(error).map(|fault| &fault.0)
    }
}

impl std::fmt::Display for ProgramFault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for ProgramFault {}

/// A handler inside its layers.
pub(crate) type Inner = BoxService<Message, (), BoxError>;

pub(crate) fn erase<S>(service: S) -> Inner
where
    S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    BoxService::new(service.map_response(drop).map_err(boxed))
}

pub(crate) fn unready(error: BoxError) -> Error {
    let text = format!("the service failed in poll_ready: {}", describe(&error));
    Error::new(ErrorKind::Service, text).with_source(error)
}
