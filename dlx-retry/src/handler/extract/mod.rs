//! A handler's arguments.

mod batch;
mod cancellation;
mod json;
mod publisher;
mod state;

use std::convert::Infallible;

use bytes::Bytes;
use tower::BoxError;

pub use self::batch::Batch;
pub(crate) use self::batch::{ItemFailure, Items};
pub use self::cancellation::Cancellation;
pub use self::json::Json;
pub use self::publisher::Publisher;
pub use self::state::{State, StateType};
use crate::format::body::{Body, BodyError};
use crate::handler::{Attempt, Failure, Message};

/// A type that can be a handler's argument.
///
/// If it fails, the handler doesn't run and the message is parked as undecodable, unless the
/// rejection is a [`Failure`](crate::Failure) that says otherwise. Take `Result<T, T::Rejection>`
/// to decide in the handler.
///
/// ```
/// use dlx_retry::{FromMessage, Message};
///
/// struct Tenant(String);
///
/// impl FromMessage for Tenant {
///     type Rejection = &'static str;
///
///     fn from_message(message: &Message) -> Result<Self, Self::Rejection> {
///         let (tenant, _) = message.routing_key().split_once('.').ok_or("the key names no tenant")?;
///         Ok(Self(tenant.into()))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an extractor, so it cannot be a handler's argument",
    label = "not an extractor",
    note = "take `Json<{Self}>` to decode the body, `State<{Self}>` for a shared value or `Batch<T>` for many messages, or implement `FromMessage`"
)]
pub trait FromMessage: Sized {
    /// Why it could not be extracted.
    type Rejection: Into<BoxError> + 'static;

    /// Set it if the value is the same for every message, as a [`State`] is. Only such an argument
    /// can stand beside a [`Batch`].
    const IS_SHARED: bool = false;

    #[doc(hidden)]
    const IS_BATCH: bool = false;

    /// Extracts it. This runs on every attempt.
    fn from_message(message: &Message) -> Result<Self, Self::Rejection>;

    /// The states that it reads. A worker that lacks one refuses to start.
    fn states() -> Vec<StateType> {
        Vec::new()
    }
}

impl FromMessage for Message {
    type Rejection = Infallible;

    fn from_message(message: &Message) -> Result<Self, Infallible> {
        Ok(message.clone())
    }
}

impl FromMessage for Attempt {
    type Rejection = Infallible;

    fn from_message(message: &Message) -> Result<Self, Infallible> {
        Ok(message.attempt())
    }
}

impl FromMessage for Bytes {
    type Rejection = Infallible;

    fn from_message(message: &Message) -> Result<Self, Infallible> {
        Ok(message.body().clone())
    }
}

/// The body as text: decompressed and decoded as its labels say, and UTF-8 if they say nothing.
impl FromMessage for String {
    type Rejection = BodyError;

    fn from_message(message: &Message) -> Result<Self, Self::Rejection> {
        Body(message.body(), message.properties()).text()
    }
}

impl<T: FromMessage, E: From<T::Rejection>> FromMessage for Result<T, E> {
    type Rejection = Infallible;

    const IS_SHARED: bool = T::IS_SHARED;
    const IS_BATCH: bool = T::IS_BATCH;

    fn from_message(message: &Message) -> Result<Self, Infallible> {
        Ok(T::from_message(message).map_err(E::from))
    }

    fn states() -> Vec<StateType> {
        T::states()
    }
}

macro_rules! tuples {
    ($(($($part:ident)*))*) => {$(
        /// Each part from the same message, as for the items of a [`Batch`].
        impl<$($part: FromMessage),*> FromMessage for ($($part,)*) {
            type Rejection = Failure;

            fn from_message(message: &Message) -> Result<Self, Failure> {
                Ok(($(message.extract::<$part>()?,)*))
            }

            fn states() -> Vec<StateType> {
                [$($part::states()),*].concat()
            }
        }
    )*};
}

tuples!((A B) (A B C));
