use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use tower::BoxError;

use crate::handler::{Failure, FromMessage, Message, ProgramFault, StateType, boxed};
use crate::model::Error;
use crate::support::lock;

/// Many messages in one call, each extracted as `T`. It derefs to `[T]`.
///
/// ```
/// use dlx_retry::{Batch, Json, State, dead_letter};
/// # #[derive(Clone)] struct Db;
/// # impl Db { async fn insert(&self, _: &[Json<u64>]) -> anyhow::Result<()> { Ok(()) } }
///
/// #[dead_letter(batch = 100, linger = "200ms")]
/// async fn insert(rows: Batch<Json<u64>>, State(db): State<Db>) -> anyhow::Result<()> {
///     db.insert(&rows).await
/// }
/// ```
///
/// A batch starts once it is full, once its first message has waited for `linger`, or at shutdown.
/// An item that doesn't decode is parked, and left out.
///
/// `Ok` acks every item. After an error the batch is called again in halves, until the bad items
/// stand alone, so the handler must be idempotent or roll back. After 20 failed calls in a row, as
/// in an outage, all that is left waits for its retry. No message is parked or discarded for an
/// error that it didn't get alone.
///
/// `T` can be a tuple, as in `Batch<(Message, Json<Row>)>`. Beside it a handler can take only what all the items share: [`State`](crate::State),
/// [`Publisher`](crate::Publisher) and [`Cancellation`](crate::Cancellation). Layers and the timeout
/// act on each call. A layer is given an empty message, from which it can extract the batch.
///
/// For a unit test, make one from a `Vec`.
pub struct Batch<T> {
    values: Vec<T>,
    /// For each value, the number of its item.
    numbers: Vec<usize>,
    items: Option<Arc<Items>>,
}

/// The messages of one call, and what the handler has said of each.
pub(crate) struct Items {
    messages: Vec<Message>,
    /// `None` until the handler has taken them.
    failures: Mutex<Option<Vec<Option<ItemFailure>>>>,
}

pub(crate) enum ItemFailure {
    /// It never reached the handler.
    LeftOut(BoxError),
    Named(BoxError),
}

impl<T> Batch<T> {
    /// Says that the item at `index` has failed, which saves the calls that would find it.
    ///
    /// The error counts as if the item had got it alone, so it can be any [`Failure`]. If the
    /// handler then returns `Ok`, the other items are acked. If it returns an error, say because it
    /// rolled back, they are called again together.
    ///
    /// ```
    /// use dlx_retry::{Batch, Failure, Json, dead_letter};
    ///
    /// #[dead_letter(batch = 100)]
    /// async fn total(amounts: Batch<Json<i64>>) -> anyhow::Result<()> {
    ///     for (index, amount) in amounts.iter().enumerate() {
    ///         if amount.is_negative() {
    ///             amounts.fail(index, Failure::permanent("a negative amount"));
    ///         }
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If there is no such item.
    pub fn fail(&self, index: usize, error: impl Into<BoxError> + 'static) {
        let (number, error) = (self.numbers[index], boxed(error));
        if let Some(items) = &self.items {
            items.fail(number, ItemFailure::Named(error));
        }
    }
}

impl<T: FromMessage> FromMessage for Batch<T> {
    type Rejection = Failure;

    const IS_BATCH: bool = true;

    fn from_message(message: &Message) -> Result<Self, Failure> {
        let Some(items) = message.items() else {
            return Err(Failure::retry(ProgramFault(Error::invalid(
                "the handler takes a `Batch`, but is given single messages; run it in a `Worker` \
                 or with `into_service`, and have it as an argument or name it in `requires`",
            ))));
        };
        // A layer may extract it too, or call again. No failure is forgotten for that.
        let (mut values, mut numbers) = (Vec::new(), Vec::new());
        for (number, item) in items.messages.iter().enumerate() {
            if items.with_failure(number, |failure| failure.is_some()) {
                continue;
            }
            match item.extract() {
                Ok(value) => {
                    values.push(value);
                    numbers.push(number);
                }
                Err(error) => items.fail(number, ItemFailure::LeftOut(error.into())),
            }
        }
        if values.is_empty() {
            return Err(Failure::permanent("every item of the batch has failed"));
        }
        Ok(Self {
            values,
            numbers,
            items: Some(items.clone()),
        })
    }

    fn states() -> Vec<StateType> {
        T::states()
    }
}

impl Items {
    pub(crate) fn new(messages: Vec<Message>) -> Arc<Self> {
        Arc::new(Self {
            messages,
            failures: Mutex::default(),
        })
    }

    pub(in crate::handler) fn messages(&self) -> &[Message] {
        &self.messages
    }

    fn fail(&self, number: usize, failure: ItemFailure) {
        self.with_failure(number, |slot| *slot = Some(failure));
    }

    fn with_failure<T>(
        &self,
        number: usize,
        change: impl FnOnce(&mut Option<ItemFailure>) -> T,
    ) -> T {
        let none_yet = || self.messages.iter().map(|_| None).collect();
        change(&mut lock(&self.failures).get_or_insert_with(none_yet)[number])
    }

    /// One for each item, or `None` if the handler never took them.
    pub(crate) fn take_failures(&self) -> Option<Vec<Option<ItemFailure>>> {
        lock(&self.failures).take()
    }
}

impl<T> From<Vec<T>> for Batch<T> {
    fn from(values: Vec<T>) -> Self {
        Self {
            numbers: (0..values.len()).collect(),
            values,
            items: None,
        }
    }
}

impl<T> Deref for Batch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.values
    }
}

impl<T> IntoIterator for Batch<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.into_iter()
    }
}

impl<'a, T> IntoIterator for &'a Batch<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.iter()
    }
}

impl<T: fmt::Debug> fmt::Debug for Batch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batch").field(&self.values).finish()
    }
}
