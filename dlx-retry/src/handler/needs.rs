//! What a handler's arguments ask of its consumer.

use super::{Context, FromMessage, Handler, StateType};
use crate::model::{Error, Policy};

#[derive(Clone, Debug, Default)]
pub(crate) struct Needs {
    states: Vec<StateType>,
    pub(super) takes_batch: bool,
    /// Whether one argument is a batch, and another is a batch too or about a single message.
    mixes: bool,
}

impl Needs {
    pub(super) fn of_handler<Arguments, H: Handler<Arguments>>() -> Self {
        Self {
            states: H::states(),
            takes_batch: H::TAKES_BATCH,
            mixes: H::TAKES_BATCH && H::UNSHARED > 1,
        }
    }

    pub(crate) fn add<T: FromMessage>(&mut self) {
        self.states.extend(T::states());
        self.takes_batch |= T::IS_BATCH;
    }

    pub(crate) fn check(&self, policy: &Policy, context: &Context) -> Result<(), Error> {
        if self.mixes {
            return Err(Error::invalid(
                "beside a `Batch`, a handler can take only what all its items share, such as \
                 `State`; put the other argument inside the batch, as in \
                 `Batch<(Message, Json<T>)>`",
            ));
        }
        if policy.asks_for_batches() && !self.takes_batch {
            return Err(Error::invalid(
                "`batch` and `linger` are for a handler that takes a `Batch<T>`, in a `Worker` or \
                 with `into_service`",
            ));
        }
        self.states.iter().try_for_each(|it| it.check(context))
    }
}
