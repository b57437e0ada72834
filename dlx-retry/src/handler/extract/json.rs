use std::ops::{Deref, DerefMut};

use serde::de::DeserializeOwned;

use crate::handler::{FromMessage, Message};

/// The body, decoded from JSON. A body that doesn't decode is parked at once.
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
        let body = message.body();
        // .NET and PowerShell publishers often begin with a byte order mark.
        serde_json::from_slice(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body)).map(Self)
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
