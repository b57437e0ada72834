//! What one consumer's messages share.

use std::any::Any;
use std::error::Error as StdError;
use std::sync::Arc;

use tower::BoxError;

use super::failure::{chain, decision_in};
use super::outbox::Outbox;
use crate::handler::Failure;

pub(crate) type Classifier =
    Arc<dyn Fn(&(dyn StdError + 'static)) -> Option<Failure> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Context {
    pub(crate) states: Vec<Arc<dyn Any + Send + Sync>>,
    pub(crate) classifiers: Vec<Classifier>,
    pub(crate) outbox: Option<Arc<dyn Outbox>>,
}

impl Context {
    pub(crate) fn state<S: 'static>(&self) -> Option<&S> {
        self.states
            .iter()
            .rev()
            .find_map(|state| state.downcast_ref())
    }

    /// Lets the classifiers decide on an error that carries no decision.
    pub(crate) fn classify(&self, error: BoxError) -> BoxError {
        if self.classifiers.is_empty() || decision_in(&error).is_some() {
            return error;
        }
        let classified = chain(&error)
            .find_map(|error| self.classifiers.iter().find_map(|classify| classify(error)));
        match classified {
            Some(failure) => Failure::decided(failure.decision(), error).into(),
            None => error,
        }
    }
}
