//! Points `Q.retry` at a schedule.

use super::{Piece, Setup, differs_in};
use crate::model::{Current, Error, ErrorKind, Refusal};

/// Workers that start together can each replace the pointer under another.
const SWAP_TRIES: usize = 10;
/// The argument of `Q.retry` that names the schedule.
const SCHEDULE: &str = "alternate-exchange";

impl Setup<'_> {
    pub(super) async fn pointer(&mut self) -> Result<(), Error> {
        let parts = self.topology.pointer();
        let (pointer, binding) = (&parts.exchanges[0], &parts.bindings[0]);
        let piece = Piece::Exchange(pointer.name.clone());
        for _ in 0..SWAP_TRIES {
            let remembered = self.memory.refusals.contains_key(&piece);
            let Err(error) = self.parts(&parts).await else {
                return Ok(());
            };
            if error.kind() == ErrorKind::NotFound {
                continue;
            }
            let unworded = error.is(Refusal::Unworded) && !error.is_transient();
            if !differs_in(&error, SCHEDULE) && !unworded {
                return Err(error);
            }
            if !self.starting && self.leads_somewhere(&error).await? {
                match self.declarer.bind(binding).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    bound => return bound,
                }
            }
            self.memory.refusals.remove(&piece);
            if remembered {
                // A third schedule may have come since.
                continue;
            }
            // Unbound first, so that nacks in the gap come straight back and don't go unrouted.
            self.declarer.unbind(binding).await?;
            self.declarer.delete_exchange(&pointer.name).await?;
        }
        Err(Error::new(
            ErrorKind::Unreachable,
            "other workers keep replacing the schedule",
        ))
    }

    /// Whether the other schedule, which the broker's refusal names, still has its exchanges.
    async fn leads_somewhere(&mut self, refusal: &Error) -> Result<bool, Error> {
        let current = match refusal.refusal() {
            Some(Refusal::Differs {
                current: Current::Value(name) | Current::Cut(name),
                ..
            }) => name.rsplit_once(".steps."),
            _ => None,
        };
        let Some(fingerprint) = current
            .and_then(|(_, rest)| rest.get(..8))
            .filter(|text| !text.contains('.'))
        else {
            // The broker cuts its text at 255 bytes.
            return Ok(true);
        };
        let names = &self.topology.names;
        for exchange in [names.steps(fingerprint), names.first(fingerprint)] {
            self.look_for(&Piece::Exchange(exchange.clone())).await?;
            if self.repaired.contains(&exchange) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Whether a refusal to declare `Q.retry` proves that it is the user's, and no schedule's pointer.
pub(super) fn is_foreign_pointer(refusal: &Error) -> bool {
    matches!(refusal.refusal(), Some(Refusal::Differs { argument, .. }) if argument != SCHEDULE)
}
