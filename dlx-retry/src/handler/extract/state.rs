use std::any::{Any, TypeId, type_name};
use std::ops::Deref;

use crate::handler::context::Context;
use crate::handler::{Failure, FromMessage, Message};
use crate::model::Error;

/// A clone of the value that was passed to [`Consumer::state`](crate::Consumer::state) or
/// [`DeadLetterLayer::state`](crate::DeadLetterLayer::state).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State<S>(pub S);

impl<S: Clone + Send + Sync + 'static> FromMessage for State<S> {
    type Rejection = Failure;

    const IS_SHARED: bool = true;

    fn from_message(message: &Message) -> Result<Self, Failure> {
        let state = message.context().state::<S>().cloned();
        // The program is at fault and not the message, so it keeps its retries.
        state
            .map(Self)
            .ok_or_else(|| Failure::retry(StateType::of::<S>().missing()))
    }

    fn states() -> Vec<StateType> {
        vec![StateType::of::<S>()]
    }
}

impl<S> Deref for State<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

/// The type of a state that an extractor reads. See [`FromMessage::states`].
#[derive(Clone, Copy, Debug)]
pub struct StateType {
    id: TypeId,
    name: &'static str,
}

impl StateType {
    /// The type `S`, as in `State<S>`.
    pub fn of<S: 'static>() -> Self {
        Self {
            id: TypeId::of::<S>(),
            name: type_name::<S>(),
        }
    }

    pub(crate) fn check(self, context: &Context) -> Result<(), Error> {
        let given = context
            .states
            .iter()
            .any(|state| <dyn Any>::type_id(&**state) == self.id);
        given.then_some(()).ok_or_else(|| self.missing())
    }

    fn missing(self) -> Error {
        Error::invalid(format!(
            "the handler takes `State<{}>`; pass a value of that type to `.state()`",
            self.name
        ))
    }
}
