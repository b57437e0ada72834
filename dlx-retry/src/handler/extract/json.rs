use std::ops::{Deref, DerefMut};

use serde::de::{DeserializeOwned, Error as _};

use crate::format::body::Body;
use crate::handler::{FromMessage, Message};

/// The body, decoded from JSON. A body that doesn't decode is parked at once.
///
/// Like `String`, it first undoes the `gzip` or `deflate` that the message declares, up to 32 MiB,
/// and reads the declared charset.
///
/// To decide for yourself, take a `Result`:
///
/// ```
/// use dlx_retry::{Failure, Json, dead_letter};
///
/// #[dead_letter]
/// async fn count(body: Result<Json<u64>, serde_json::Error>) -> Result<(), Failure> {
///     let Json(number) = body.map_err(Failure::discard)?;
///     println!("{number}");
///     Ok(())
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<T: DeserializeOwned> FromMessage for Json<T> {
    type Rejection = serde_json::Error;

    fn from_message(message: &Message) -> Result<Self, Self::Rejection> {
        let body = Body(message.body(), message.properties());
        let json = body.as_utf8().map_err(serde_json::Error::custom)?;
        serde_json::from_slice(&json).map(Self).map_err(|error| {
            match !error.is_data() && body.is_labelled_other_than_json() {
                true => serde_json::Error::custom(body.error(error)),
                false => error,
            }
        })
    }
}

impl<T> Deref for Json<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Json<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
