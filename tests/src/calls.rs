//! A handler that records its calls.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dlx_retry::{Consumer, Message, Policy, Queue};

use crate::wait::until_true;

/// Every call of a handler, in order.
#[derive(Clone, Default)]
pub struct Calls(Arc<Mutex<Vec<(Instant, Message)>>>);

impl Calls {
    /// Records a call.
    pub fn note(&self, message: &Message) {
        self.0
            .lock()
            .unwrap()
            .push((Instant::now(), message.clone()));
    }

    /// A consumer that records each call and then runs `handler`.
    pub fn consumer<F>(
        &self,
        queue: impl Into<Queue>,
        policy: Policy,
        handler: impl Fn(Message) -> F + Send + Sync + 'static,
    ) -> Consumer
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let calls = self.clone();
        Consumer::new(queue, policy, move |message: Message| {
            calls.note(&message);
            handler(message)
        })
    }

    /// A consumer that fails on every message whose body doesn't start with `good`.
    pub fn failing(&self, queue: impl Into<Queue>, policy: Policy) -> Consumer {
        self.consumer(queue, policy, fail_unless_good)
    }

    /// The message of each call.
    pub fn messages(&self) -> Vec<Message> {
        self.0
            .lock()
            .unwrap()
            .iter()
            .map(|(_, message)| message.clone())
            .collect()
    }

    /// How many calls there were.
    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// The attempt number of each call.
    pub fn attempts(&self) -> Vec<u32> {
        self.messages()
            .iter()
            .map(|message| message.attempt().number())
            .collect()
    }

    /// The body of each call.
    pub fn bodies(&self) -> Vec<String> {
        self.messages().iter().map(body).collect()
    }

    /// Only the calls with this body.
    pub fn of(&self, wanted: &str) -> Self {
        let calls = self.0.lock().unwrap();
        let same = calls
            .iter()
            .filter(|(_, message)| message.body() == wanted.as_bytes());
        Self(Arc::new(Mutex::new(same.cloned().collect())))
    }

    /// The time between each call and the next.
    pub fn gaps(&self) -> Vec<Duration> {
        self.0
            .lock()
            .unwrap()
            .windows(2)
            .map(|pair| pair[1].0 - pair[0].0)
            .collect()
    }

    /// Waits until there have been at least this many calls.
    pub async fn reach(&self, count: usize) {
        until_true(&format!("{count} calls"), || self.count() >= count).await;
    }
}

/// Fails unless the body starts with `good`.
pub async fn fail_unless_good(message: Message) -> anyhow::Result<()> {
    anyhow::ensure!(message.body().starts_with(b"good"), "declined");
    Ok(())
}

/// The body as text.
pub fn body(message: &Message) -> String {
    String::from_utf8_lossy(message.body()).into_owned()
}
