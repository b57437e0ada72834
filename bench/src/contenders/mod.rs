//! The ways to consume that are compared.

mod ours;
mod plain;
mod queuey;
mod shove;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::handler::{Handler, ID_DIGITS, Work};

/// The work queue. The rivals fix its name at compile time.
pub const QUEUE: &str = "bench";
/// In total, for every contender that isn't on its defaults.
const PREFETCH: u16 = 256;

/// The work queue's type, which also decides whether a retry is a nack or a move.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Quorum,
    Classic,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Contender {
    /// A lapin loop on dlx-retry's queues.
    Plain(Kind),
    /// Parks with headers like those that dlx-retry writes.
    PlainWithHeaders,
    Ours(Kind),
    OursDefaults,
    Queuey {
        channels: u16,
    },
    QueueyDefaults,
    Shove {
        consumers: u16,
    },
    ShoveBatches,
    ShoveDefaults,
}

/// The queues beside the work queue.
pub struct SideQueues {
    pub holding: String,
    pub parked: String,
}

impl Contender {
    pub async fn declare(self, url: &str, work: Work) -> Result<SideQueues> {
        match self {
            Self::Plain(kind) | Self::Ours(kind) => ours::declare(url, kind, work).await,
            Self::PlainWithHeaders | Self::OursDefaults => {
                ours::declare(url, Kind::Quorum, work).await
            }
            Self::Queuey { .. } => queuey::declare::<queuey::Tuned>(url, work).await,
            Self::QueueyDefaults => queuey::declare::<queuey::Stock>(url, work).await,
            Self::Shove { .. } | Self::ShoveBatches | Self::ShoveDefaults => {
                shove::declare(url, work).await
            }
        }
    }

    /// Runs until the process ends.
    pub async fn consume(self, url: &str, handler: &'static Handler) -> Result<()> {
        match self {
            Self::Plain(kind) => plain::consume(url, kind, None, handler).await,
            Self::PlainWithHeaders => {
                plain::consume(url, Kind::Quorum, Some(plain::parking_headers()), handler).await
            }
            Self::Ours(kind) => ours::consume(url, kind, Some(PREFETCH), handler).await,
            Self::OursDefaults => ours::consume(url, Kind::Quorum, None, handler).await,
            Self::Queuey { channels } => queuey::consume_tuned(url, channels, handler).await,
            Self::QueueyDefaults => queuey::consume_stock(url, handler).await,
            Self::Shove { consumers } => shove::consume(url, Some(consumers), handler).await,
            Self::ShoveBatches => shove::consume_batches(url, handler).await,
            Self::ShoveDefaults => shove::consume(url, None, handler).await,
        }
    }

    /// `size` bytes of payload, in whatever envelope the contender needs.
    pub fn body(self, id: u32, size: usize) -> Vec<u8> {
        let payload = format!("{id:0ID_DIGITS$}") + &"x".repeat(size - ID_DIGITS);
        match self {
            Self::Queuey { .. } | Self::QueueyDefaults => queuey::envelope(payload),
            _ => payload.into_bytes(),
        }
    }
}
