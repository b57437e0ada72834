//! The user's own exchanges: declares them, and checks that each binding suits the type they have.

use super::{Piece, Setup};
use crate::format::topology::{EXCHANGE_TYPES, ExchangePart};
use crate::model::Inlet;
use crate::model::{Current, Error, ErrorKind, Refusal};

impl Setup<'_> {
    /// For those that someone else declares. It creates nothing.
    pub(super) async fn check_existing_exchanges(&mut self) -> Result<(), Error> {
        let topology = self.topology;
        let declared = topology.inlets().exchanges;
        let mut checked: Vec<_> = declared.iter().map(|part| part.name.as_str()).collect();
        for inlet in &topology.queue.bindings {
            let name = inlet.exchange.name.as_str();
            // `Topology` knows the types of the broker's own.
            if name.starts_with("amq.") || checked.contains(&name) {
                continue;
            }
            let exists = self.look(&Piece::Exchange(name.into())).await?;
            let suits_all = (EXCHANGE_TYPES.iter()).all(|kind| inlet.misfit(kind).is_none());
            if exists && !suits_all {
                checked.push(name);
                // Declaring what exists changes nothing, and is the only way to learn its type.
                let guess = ExchangePart::new(name, inlet.likely_type(), None);
                let answer = self.declarer.exchange(&guess).await;
                self.check_bindings(&guess, answer).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn declare_users_exchanges(&mut self) -> Result<(), Error> {
        for exchange in &self.topology.inlets().exchanges {
            let piece = Piece::Exchange(exchange.name.clone());
            let answer = self.exchange(exchange).await;
            match &answer {
                // It is the user's, and serves as it is.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) if error.kind() == ErrorKind::Permission => {
                    if self.is_missing(&piece).await? {
                        return answer;
                    }
                }
                other => other.clone()?,
            }
            // Later on, an error would only stop the messages that do arrive.
            if self.starting {
                self.check_bindings(exchange, answer).await?;
            }
        }
        Ok(())
    }

    /// `answer` is what the broker said when the exchange was declared as `guess`.
    async fn check_bindings(
        &mut self,
        guess: &ExchangePart,
        answer: Result<(), Error>,
    ) -> Result<(), Error> {
        let inlets = self.topology.queue.bindings.iter();
        let inlets: Vec<&Inlet> = inlets
            .filter(|inlet| inlet.exchange.name == guess.name)
            .collect();
        if inlets.is_empty() {
            return Ok(());
        }
        let Some(kind) = self.learn_type(guess, answer).await? else {
            return Ok(());
        };
        match inlets.iter().find_map(|inlet| inlet.misfit(&kind)) {
            Some(misfit) => Err(Error::new(ErrorKind::Conflict, misfit)),
            None => Ok(()),
        }
    }

    /// `None` if the account may not ask, or the server's answers don't tell.
    async fn learn_type(
        &mut self,
        guess: &ExchangePart,
        mut answer: Result<(), Error>,
    ) -> Result<Option<String>, Error> {
        let mut tried = guess.kind;
        let mut untried = EXCHANGE_TYPES
            .into_iter()
            .filter(|kind| *kind != guess.kind);
        loop {
            let refusal = match answer {
                Ok(()) => return Ok(Some(tried.into())),
                Err(error) if error.kind() == ErrorKind::Conflict => error,
                Err(error) if error.is_transient() => return Err(error),
                Err(_) => return Ok(None),
            };
            if let Some(kind) = type_in_refusal(&refusal, tried) {
                return Ok(Some(kind.into()));
            }
            // The text was cut short, or is another server's.
            let Some(next) = untried.next() else {
                return Ok(None);
            };
            tried = next;
            let other = ExchangePart::new(&guess.name, next, None);
            answer = self.declarer.exchange(&other).await;
        }
    }
}

/// RabbitMQ names the first difference, and compares the type before anything else.
fn type_in_refusal<'a>(refusal: &'a Error, tried: &'a str) -> Option<&'a str> {
    match refusal.refusal()? {
        Refusal::Differs { argument, .. } if argument != "type" => Some(tried),
        // A plugin's type is quoted twice.
        Refusal::Differs {
            current: Current::Value(kind),
            ..
        } => Some(kind.trim_matches('\'')),
        _ => None,
    }
}
