//! Checks the topology for a worker that declares nothing.

use super::{Findings, Piece, Setup};
use crate::format::topology::Parts;
use crate::model::{Error, ErrorKind};

impl Setup<'_> {
    /// Declares nothing, and names the first piece that is missing.
    pub(in crate::service::queue) async fn verify(&mut self) -> Result<Findings, Error> {
        let mut needed = self.topology.base();
        needed.add(self.topology.inlets());
        let found = async {
            self.look(&Piece::Queue(self.topology.names.work.clone()))
                .await?;
            for piece in pieces(&needed) {
                self.look(&piece).await?;
            }
            Ok(())
        };
        found.await.map_err(|error: Error| match error.kind() {
            ErrorKind::NotFound => {
                error.advise("import `Topology::definitions` for this queue and policy")
            }
            _ => error,
        })?;
        let obstacle =
            Some("this worker declares nothing, so it cannot see the queue's arguments".into());
        Ok(Findings {
            obstacle,
            ..Findings::default()
        })
    }

    /// Fails unless each is seen to be there.
    pub(in crate::service::queue) async fn find(&mut self, parts: &Parts) -> Result<(), Error> {
        for piece in pieces(parts) {
            match &piece {
                Piece::Queue(name) => drop(self.declarer.find_queue(name).await?),
                Piece::Exchange(name) => self.declarer.find_exchange(name).await?,
            }
        }
        Ok(())
    }
}

fn pieces(parts: &Parts) -> Vec<Piece> {
    let queues = parts.queues.iter().map(|it| Piece::Queue(it.name.clone()));
    let exchanges = parts.exchanges.iter();
    let exchanges = exchanges.map(|it| Piece::Exchange(it.name.clone()));
    queues.chain(exchanges).collect()
}
