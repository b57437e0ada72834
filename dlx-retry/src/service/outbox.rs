//! Sends what handlers publish.

use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use tokio::time::sleep;

use super::shared_engine::SharedEngine;
use crate::engine::{PATIENCE, unconfirmed};
use crate::handler::{Outbox, Sending};
use crate::model::Error;
use crate::support::lock;
use crate::transport::{Link, Publish, Sender, pause_after};

pub(super) struct BrokerOutbox {
    /// It has channels of its own, so that a handler's bad publish cannot fail a move.
    sender: Sender,
    engine: Arc<SharedEngine>,
}

/// Counts a delivery as stuck until it is dropped.
struct Stuck<'a>(&'a SharedEngine, u64);

impl BrokerOutbox {
    pub(super) fn new(link: Link, engine: Arc<SharedEngine>) -> Self {
        let sender = Sender::new(link);
        Self { sender, engine }
    }
}

impl Outbox for BrokerOutbox {
    fn send<'a>(&'a self, sending: Sending<'a>) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let publish = Publish {
                exchange: sending.exchange,
                routing_key: sending.routing_key,
                body: &sending.message.body,
                properties: &sending.message.properties,
                mandatory: sending.mandatory,
            };
            let cause = Mutex::new(None);
            let sent = async {
                let mut failures = 0;
                loop {
                    match self.sender.send(publish).await {
                        Err(error) if error.is_transient() => *lock(&cause) = Some(error),
                        sent => return sent,
                    }
                    sleep(pause_after(failures)).await;
                    failures += 1;
                }
            };
            // Handlers that all wait here stall their consumer, which its health must show.
            let count_as_stuck = async {
                sleep(PATIENCE).await;
                let cause = lock(&cause).take().unwrap_or_else(unconfirmed);
                let cause = cause.context("a handler's publish is waiting");
                (self.engine).update(|engine| engine.progress.stuck(sending.delivery, &cause));
                let _stuck = Stuck(&self.engine, sending.delivery);
                std::future::pending().await
            };
            tokio::select! {
                biased;
                sent = sent => sent,
                never = count_as_stuck => never,
            }
        })
    }
}

impl Drop for Stuck<'_> {
    fn drop(&mut self) {
        self.0.update(|engine| engine.progress.unstuck(self.1));
    }
}
