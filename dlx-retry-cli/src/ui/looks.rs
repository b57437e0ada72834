//! Readings of a parking lot. Each runs as a task, and what it found is kept for a little while.
//!
//! Only counts and one page of messages are kept, so another page or search is another reading.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use dlx_retry::parking_lot::{Id, Parked};
use tokio::sync::SetOnce;

use super::app::{App, lock};
use super::editing;
use super::listing::Listings;
use super::place::Place;
use crate::exit::{Code, Outcome};
use crate::work::choice::{self, Choice, Goal};
use crate::work::lot::Lot;
use crate::work::reading::{self, Extent, Progress};
use crate::work::session::Session;
use crate::work::{body, details};

const MOST_KEPT: usize = 12;
/// A reading is shown for this long, or for ten times as long as it took.
const FRESH_FOR: Duration = Duration::from_secs(15);
const BODY_SHOWN: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    List,
    Show,
    Replay,
    Purge,
}

pub(super) struct Look {
    pub(super) number: u64,
    pub(super) purpose: Purpose,
    pub(super) place: Place,
    pub(super) progress: Progress,
    pub(super) ended: SetOnce<Ended>,
}

pub(super) struct Ended {
    pub(super) found: Outcome<Found>,
    pub(super) at: SystemTime,
    stale_from: Instant,
}

pub(super) enum Found {
    List(Box<Listings>),
    Message(Shown),
    Count(Choice),
}

pub(super) struct Shown {
    pub(super) id: Id,
    pub(super) queue: String,
    pub(super) error: String,
    pub(super) history: Vec<(String, String)>,
    pub(super) properties: Vec<(String, String)>,
    pub(super) body: (String, Vec<String>),
    /// The text to edit, or why there is none.
    pub(super) editable: Result<String, &'static str>,
}

#[derive(Default)]
pub(super) struct Looks {
    kept: Mutex<VecDeque<Arc<Look>>>,
    started: AtomicU64,
}

impl Purpose {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::List => "list",
            Self::Show => "show",
            Self::Replay => "replay",
            Self::Purge => "purge",
        }
    }
}

impl Looks {
    /// The reading that is under way or still fresh, or else a new one.
    pub(super) fn at(&self, app: &Arc<App>, purpose: Purpose, place: Place) -> Arc<Look> {
        let mut kept = lock(&self.kept);
        let mut fresh = kept
            .iter()
            .rev()
            .filter(|it| it.purpose == purpose && it.is_fresh());
        if let Some(look) = fresh.find(|it| it.place == place || it.has_group_at(&place)) {
            return look.clone();
        }
        let look = Arc::new(Look {
            number: self.started.fetch_add(1, Relaxed),
            progress: app.progress(),
            ended: SetOnce::new(),
            purpose,
            place,
        });
        kept.push_back(look.clone());
        if kept.len() > MOST_KEPT {
            kept.pop_front().inspect(|it| it.progress.stop.cancel());
        }
        app.tasks.spawn(look.clone().run(app.clone()));
        look
    }

    pub(super) fn numbered(&self, number: u64) -> Option<Arc<Look>> {
        (lock(&self.kept).iter().find(|it| it.number == number)).cloned()
    }

    /// Gives whether it was still kept.
    pub(super) fn forget(&self, look: &Look) -> bool {
        let mut kept = lock(&self.kept);
        let index = kept.iter().position(|it| it.number == look.number);
        index.and_then(|index| kept.remove(index)).is_some()
    }

    /// Those that have ended, since a change has made them wrong.
    pub(super) fn forget_all_of(&self, lot: &Lot) {
        lock(&self.kept).retain(|look| look.place.lot != *lot || !look.ended.initialized());
    }
}

impl Look {
    fn is_fresh(&self) -> bool {
        (self.ended.get()).is_none_or(|ended| Instant::now() < ended.stale_from)
    }

    fn has_group_at(&self, place: &Place) -> bool {
        let found = self.ended.get().map(|ended| &ended.found);
        matches!(found, Some(Ok(Found::List(all))) if all.at(&self.place, place).is_some())
    }

    async fn run(self: Arc<Self>, app: Arc<App>) {
        let turn = app.turn_at(&self.place.lot, &self.progress.stop).await;
        let began = Instant::now();
        let end = |found| {
            let stale_from = Instant::now() + FRESH_FOR.max(began.elapsed() * 10);
            let at = SystemTime::now();
            let _ = self.ended.set(Ended {
                found,
                at,
                stale_from,
            });
        };
        match turn {
            Ok(mut session) => {
                let found = self.read(&mut session).await;
                session.close().await;
                // Within the turn, so that a change that comes next forgets it.
                end(found);
            }
            Err(exit) => end(Err(exit)),
        }
    }

    async fn read(&self, session: &mut Session) -> Outcome<Found> {
        let (place, progress) = (&self.place, &self.progress);
        let (lots, filter) = (std::slice::from_ref(&place.lot), place.filter()?);
        let goal = match self.purpose {
            Purpose::List => {
                let mut listings = Box::<Listings>::default();
                let read = reading::read(session, lots, Extent::All, progress, |_, message| {
                    if filter.matches(&message) {
                        listings.add(place, &message);
                    }
                    ControlFlow::Continue(())
                });
                listings.coverage = read.await?;
                return Ok(Found::List(listings));
            }
            Purpose::Show => {
                let id = filter.id.first();
                let id = id.ok_or_else(|| Code::Usage.because("the address names no message"))?;
                let (_, message) = reading::find(session, lots, *id, progress).await?;
                return Ok(Found::Message(Shown::of(message)));
            }
            Purpose::Replay => Goal::Replay(place.to.as_deref()),
            Purpose::Purge => Goal::Purge,
        };
        let chosen = choice::choose(session, lots, (&filter, None), goal, progress);
        chosen.await.map(Found::Count)
    }
}

impl Shown {
    fn of(message: Parked) -> Self {
        Self {
            history: details::history(&message, SystemTime::now()),
            properties: details::properties(&message),
            body: body::describe(&message, false, BODY_SHOWN),
            editable: editing::text_of(&message).map(String::from),
            id: message.id,
            queue: message.queue,
            error: message.error,
        }
    }
}
