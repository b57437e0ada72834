//! What is kept of a reading for a queue's page, and for the first page of each of its groups.

use std::collections::HashMap;
use std::time::SystemTime;

use dlx_retry::parking_lot::{Id, Parked};
use dlx_retry::text::printable;

use super::place::Place;
use super::timeline::Timeline;
use crate::work::groups::{GroupId, Groups};
use crate::work::reading::Coverage;

pub(super) const PAGE_SIZE: u64 = 50;
/// Opening any later group takes another reading.
const MOST_GROUPS: usize = 100;

#[derive(Default)]
pub(super) struct Listings {
    pub(super) coverage: Coverage,
    pub(super) whole: Listing,
    by_group: HashMap<GroupId, Listing>,
}

#[derive(Default)]
pub(super) struct Listing {
    pub(super) groups: Groups,
    pub(super) timeline: Timeline,
    pub(super) lines: Vec<Line>,
}

pub(super) struct Line {
    pub(super) id: Id,
    pub(super) parked_at: Option<SystemTime>,
    pub(super) routing_key: String,
    pub(super) error: String,
}

impl Listings {
    pub(super) fn add(&mut self, place: &Place, message: &Parked) {
        self.whole.add(place, place.page, message);
        let group = GroupId::of(&message.group());
        if self.by_group.len() < MOST_GROUPS || self.by_group.contains_key(&group) {
            (self.by_group.entry(group).or_default()).add(place, 0, message);
        }
    }

    /// The listing for `wanted`, if that is one group of the place that was `read`.
    pub(super) fn at(&self, read: &Place, wanted: &Place) -> Option<&Listing> {
        let group = GroupId::parse(wanted.value("group")?)?;
        let is_within = read.value("group").is_none() && read.with("group", group) == *wanted;
        self.by_group.get(&group).filter(|_| is_within)
    }
}

impl Listing {
    fn add(&mut self, place: &Place, page: u64, message: &Parked) {
        if self.groups.total / PAGE_SIZE == page {
            self.lines.push(Line {
                id: message.id,
                parked_at: message.parked_at,
                routing_key: message.routing_key.clone(),
                error: printable(&message.error, 300),
            });
        }
        self.groups.add(&place.lot, message);
        self.timeline.add(message.parked_at);
    }
}
