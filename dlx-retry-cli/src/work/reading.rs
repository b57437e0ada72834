//! Reads parking lots, whole or in part, and says how much that was.

use std::ops::ControlFlow;

use dlx_retry::parking_lot::{Id, Parked};
use indicatif::ProgressBar;
use tokio_util::sync::CancellationToken;

use super::lot::{Lot, describe};
use super::session::Session;
use crate::exit::{Code, Outcome};

/// Up to this many messages, or this many bytes of bodies, take a few seconds to read.
const QUICK: (u64, usize) = (50_000, 256 << 20);
const SAMPLE: u64 = 1000;

pub(crate) const HIDDEN: &str = "More may be parked: a `delayed-retry-type` policy hides a message for a \
    while after it is requeued, as it is by a look that cannot copy it. `dlx check` names any such policy.";

/// How much of each parking lot to read.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    All,
    AllIfQuick,
    First(u64),
}

/// Shows how far a reading has come, and can stop it.
#[derive(Clone)]
pub(crate) struct Progress {
    pub(crate) bar: ProgressBar,
    pub(crate) stop: CancellationToken,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Coverage {
    pub(crate) parked: u64,
    pub(crate) read: u64,
    pub(crate) may_hide_messages: bool,
}

impl Coverage {
    pub(crate) fn is_a_sample(self) -> bool {
        self.read < self.parked
    }
}

/// Shows `visit` each message until it breaks.
pub(crate) async fn read(
    session: &mut Session,
    lots: &[Lot],
    extent: Extent,
    Progress { bar, stop }: &Progress,
    mut visit: impl FnMut(&Lot, Parked) -> ControlFlow<()>,
) -> Outcome<Coverage> {
    let (mut coverage, mut is_over) = (Coverage::default(), false);
    for lot in lots {
        let open = session.open(lot).await?;
        let parked = open.depth().await?;
        let (limit, mut bytes_left) = match extent {
            Extent::All => (u64::MAX, usize::MAX),
            Extent::AllIfQuick if parked <= QUICK.0 => (u64::MAX, QUICK.1),
            Extent::AllIfQuick => (SAMPLE, usize::MAX),
            Extent::First(count) => (count, usize::MAX),
        };
        bar.inc_length(parked.min(limit));
        let mut read = 0;
        let scanned = open.scan(|message| {
            bar.inc(1);
            read += 1;
            bytes_left = bytes_left.saturating_sub(message.body.len());
            is_over = visit(lot, message).is_break() || stop.is_cancelled();
            match is_over || read == limit || (bytes_left == 0 && read >= SAMPLE) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        });
        scanned.await?;
        coverage.parked += parked;
        // What was parked meanwhile must not make up for what another lot left unread.
        coverage.read += read.min(parked);
        coverage.may_hide_messages |= open.may_hide_messages().await?;
        if is_over || stop.is_cancelled() {
            break;
        }
    }
    Ok(coverage)
}

/// The message with this id, and where it is.
pub(crate) async fn find(
    session: &mut Session,
    lots: &[Lot],
    id: Id,
    progress: &Progress,
) -> Outcome<(Lot, Parked)> {
    let mut found = None;
    let searched = read(session, lots, Extent::All, progress, |lot, message| {
        if message.id != id {
            return ControlFlow::Continue(());
        }
        found = Some((lot.clone(), message));
        ControlFlow::Break(())
    });
    let coverage = searched.await?;
    found.ok_or_else(|| {
        if progress.stop.is_cancelled() {
            return Code::Unfinished.because("interrupted");
        }
        let mut text = missing(lots, id) + "; one that is parked again gets a new id";
        if coverage.may_hide_messages {
            text += &format!(". {HIDDEN}");
        }
        Code::NotFound.because(text)
    })
}

pub(crate) fn missing(lots: &[Lot], id: Id) -> String {
    let quote = if lots.len() == 1 { "'" } else { "" };
    let lots = describe(lots);
    format!("no message in {quote}{lots}{quote} has the id {id}")
}
