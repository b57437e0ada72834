//! Checks the topology for a worker that declares nothing.

use super::{Findings, Piece, Setup};
use crate::{Error, ErrorKind};

impl Setup<'_> {
    /// Declares nothing, and names the first piece that is missing.
    pub(in crate::managed) async fn verify(&mut self) -> Result<Findings, Error> {
        let mut needed = self.topology.base();
        needed.add(self.topology.inlets());
        let queues = needed.queues.into_iter().map(|queue| queue.name);
        let queues = [self.topology.names.work.clone()].into_iter().chain(queues);
        let exchanges = needed.exchanges.into_iter().map(|exchange| exchange.name);
        let pieces: Vec<_> = (queues.map(Piece::Queue))
            .chain(exchanges.map(Piece::Exchange))
            .collect();
        for piece in &pieces {
            self.look(piece).await.map_err(|error| match error.kind() {
                ErrorKind::NotFound => {
                    error.advise("import `Topology::definitions` for this queue and policy")
                }
                _ => error,
            })?;
        }
        let obstacle =
            Some("this worker declares nothing, so it cannot see the queue's arguments".into());
        Ok(Findings {
            obstacle,
            ..Findings::default()
        })
    }
}
