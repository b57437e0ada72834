//! Keeps one parking lot open at a time, so that many need no more connections than one.

use dlx_retry::{Address, ParkingLot};

use super::lot::{Lot, explain};
use crate::exit::Outcome;

pub(crate) struct Session {
    address: Address,
    open: Option<(Lot, ParkingLot)>,
    /// Called after the first opening, with the server's name if it isn't RabbitMQ.
    on_server: Option<fn(Option<String>)>,
}

impl Session {
    pub(crate) fn new(address: Address, on_server: Option<fn(Option<String>)>) -> Self {
        Self {
            address,
            open: None,
            on_server,
        }
    }

    pub(crate) async fn open(&mut self, lot: &Lot) -> Outcome<&mut ParkingLot> {
        if let Some(open) = self.open.take_if(|(open, _)| open == lot) {
            return Ok(&mut self.open.insert(open).1);
        }
        self.close().await;
        let address = self.address.clone();
        let opened = match lot {
            Lot::Ours(work) => ParkingLot::open(address, work).await,
            Lot::Foreign(name) => ParkingLot::open_dead_letter_queue(address, name).await,
        };
        let opened = opened.map_err(|error| explain(lot, error))?;
        if let Some(tell) = self.on_server.take() {
            tell(opened.untested_server());
        }
        Ok(&mut self.open.insert((lot.clone(), opened)).1)
    }

    pub(crate) async fn close(&mut self) {
        if let Some((_, open)) = self.open.take() {
            open.close().await;
        }
    }
}
