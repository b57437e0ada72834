//! How one service runs its handler.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tower::BoxError;

use crate::engine::OutageSettings;
use crate::handler::{Context, HandlerResult, Message, StateType};
use crate::model::{Cause, Error, Outcome};

type ParkedHook =
    Arc<dyn Fn(Message, Cause) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;
type OutcomeHook = Arc<dyn Fn(&Message, Outcome, Option<&str>) + Send + Sync>;

/// A layer's concurrency. The layers inside it, and the user's loop, limit how many run at once.
pub(super) const UNKNOWN_CONCURRENCY: usize = usize::MAX;

#[derive(Clone)]
pub(crate) struct Settings {
    /// Its name on parked copies.
    pub(super) handler: &'static str,
    pub(crate) context: Context,
    /// The states that the handler reads.
    pub(super) states: Vec<StateType>,
    pub(super) concurrency: usize,
    pub(super) prefetch: Option<usize>,
    pub(crate) outage: Option<OutageSettings>,
    pub(super) on_parked: Option<ParkedHook>,
    pub(super) on_outcome: Vec<OutcomeHook>,
}

impl Settings {
    pub(super) fn new(handler: &'static str, concurrency: usize) -> Self {
        Self {
            handler,
            context: Context::default(),
            states: Vec::new(),
            concurrency,
            prefetch: None,
            outage: None,
            on_parked: None,
            on_outcome: Vec::new(),
        }
    }

    pub(crate) fn prefetch(&self) -> usize {
        self.prefetch.unwrap_or(self.concurrency)
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        for (name, count) in [
            ("concurrency", self.concurrency),
            ("prefetch", self.prefetch()),
        ] {
            if !(1..=u16::MAX.into()).contains(&count) {
                return Err(Error::invalid(format!("`{name}` is from 1 to 65535")));
            }
        }
        if (self.outage).is_some_and(|outage| !(2..=10_000).contains(&outage.threshold)) {
            return Err(Error::invalid(
                "`pause_on_outage` is from 2 to 10000, since one failure is no outage",
            ));
        }
        (self.states.iter()).try_for_each(|state| state.check(&self.context))
    }
}

pub(super) fn parked_hook<F>(
    hook: impl Fn(Message, Cause) -> F + Send + Sync + 'static,
) -> ParkedHook
where
    F: Future<Output: HandlerResult> + Send + 'static,
{
    Arc::new(move |message, cause| hook(message, cause).map(HandlerResult::into_result).boxed())
}
