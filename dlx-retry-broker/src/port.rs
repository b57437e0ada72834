//! Ports for a node that will not bind them until seconds later.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};

use super::BrokerError;

/// A free TCP port. The UDP port of the same number is held as a claim that other processes see.
pub(super) struct Port {
    pub(super) number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub(super) fn reserve() -> Result<Self, BrokerError> {
        // Below the ephemeral range, so that no outgoing connection takes the port meanwhile.
        let mut rng = fastrand::Rng::new();
        (0..1000)
            .find_map(|_| {
                let number = rng.u16(16_000..25_000);
                let _claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                Some(Self { number, _claim })
            })
            .ok_or_else(|| BrokerError::new("cannot find a free port on 127.0.0.1"))
    }
}
