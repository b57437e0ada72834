//! Counts messages by what went wrong.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::hash::Hasher;
use std::time::SystemTime;

use dlx_retry::parking_lot::{Id, Parked};

use super::lot::Lot;
use crate::words;

/// Bounds memory when errors don't fold.
const MAX_GROUPS: usize = 2000;
const NAMES_SHOWN: usize = 3;
const ERRORS_SHOWN: usize = 5;

/// A short name for a group's text, the same in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GroupId(u32);

impl GroupId {
    pub(crate) fn of(text: &str) -> Self {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(text.as_bytes());
        let hash = hasher.finish();
        Self((hash >> 32) as u32 ^ hash as u32)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let number = u32::from_str_radix(text, 16).ok();
        number.filter(|_| text.len() == 8).map(Self)
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

#[derive(Default)]
pub(crate) struct Groups {
    groups: HashMap<String, Group>,
    pub(crate) total: u64,
    first_lot: Option<Lot>,
    has_other_lots: bool,
    /// How many could not be read whole, and the first one's lot and flaw.
    unreadable: Option<(u64, Lot, String)>,
}

pub(crate) struct Group {
    text: String,
    pub(crate) count: u64,
    reasons: BTreeSet<&'static str>,
    pub(crate) queues: FewNames,
    pub(crate) routes: FewNames,
    oldest: Option<SystemTime>,
    newest: Option<SystemTime>,
    pub(crate) example: Id,
    /// A kind says little by itself.
    example_error: Option<String>,
    /// For a kind: the first few of its errors, folded, with their counts.
    errors: BTreeMap<String, u64>,
}

/// The first few, since a header can hold anything.
#[derive(Default)]
pub(crate) struct FewNames(BTreeSet<String>);

impl FewNames {
    fn add(&mut self, name: &str) {
        if self.0.len() <= NAMES_SHOWN && !self.0.contains(name) {
            self.0.insert(name.into());
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for FewNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = Vec::from_iter(self.0.iter().map(String::as_str));
        if let Some(one_too_many) = names.get_mut(NAMES_SHOWN) {
            *one_too_many = "…";
        }
        f.write_str(&names.join(","))
    }
}

impl Group {
    fn new(text: String, example: &Parked) -> Self {
        Self {
            text,
            count: 0,
            reasons: BTreeSet::new(),
            queues: FewNames::default(),
            routes: FewNames::default(),
            oldest: None,
            newest: None,
            example: example.id,
            example_error: example.kind.as_ref().map(|_| example.error.clone()),
            errors: BTreeMap::new(),
        }
    }

    fn add(&mut self, message: &Parked) {
        self.count += 1;
        self.reasons.insert(message.reason.as_str());
        let queue = Some(message.queue.as_str()).filter(|queue| !queue.is_empty());
        self.queues.add(queue.unwrap_or("?"));
        message.route.iter().for_each(|it| self.routes.add(it));
        self.oldest = self.oldest.into_iter().chain(message.parked_at).min();
        self.newest = self.newest.max(message.parked_at);
        if let Some(error) = message.kind.as_ref().map(|_| message.folded_error())
            && (self.errors.len() < ERRORS_SHOWN || self.errors.contains_key(&error))
        {
            *self.errors.entry(error).or_default() += 1;
        }
    }

    pub(crate) fn id(&self) -> GroupId {
        GroupId::of(&self.text)
    }

    pub(crate) fn title(&self) -> String {
        match &self.example_error {
            Some(_) if self.errors.len() > 1 => format!("[{}] different errors:", self.text),
            Some(error) => format!("[{}] {error}", self.text),
            None => self.text.clone(),
        }
    }

    /// Empty unless one kind covers several errors. The most frequent is first.
    pub(crate) fn different_errors(&self) -> Vec<(&str, u64)> {
        if self.errors.len() < 2 {
            return Vec::new();
        }
        let mut errors = Vec::from_iter(self.errors.iter().map(|(it, n)| (it.as_str(), *n)));
        errors.sort_by_key(|(_, count)| Reverse(*count));
        let others = self.count - self.errors.values().sum::<u64>();
        errors.extend((others > 0).then_some(("(other errors)", others)));
        errors
    }

    pub(crate) fn reasons(&self) -> String {
        Vec::from_iter(self.reasons.iter().copied()).join(",")
    }

    /// Of its newest and its oldest message.
    pub(crate) fn ages(&self, now: SystemTime) -> String {
        let age = |time: Option<_>| time.map_or("?".into(), |time| words::age(time, now));
        let mut ages = vec![age(self.newest), age(self.oldest)];
        ages.dedup();
        ages.join("-")
    }
}

impl Groups {
    pub(crate) fn add(&mut self, lot: &Lot, message: &Parked) {
        self.total += 1;
        self.has_other_lots |= lot != self.first_lot.get_or_insert_with(|| lot.clone());
        if !message.is_readable() {
            let first = || (0, lot.clone(), message.error.clone());
            self.unreadable.get_or_insert_with(first).0 += 1;
        }
        let text = message.group().into_owned();
        if self.groups.len() < MAX_GROUPS || self.groups.contains_key(&text) {
            let group = self.groups.entry(text);
            (group.or_insert_with_key(|text| Group::new(text.clone(), message))).add(message);
        }
    }

    pub(crate) fn largest(&self, most: usize) -> Vec<&Group> {
        let mut groups = Vec::from_iter(self.groups.values());
        groups.sort_by_key(|group| (Reverse(group.count), &group.text));
        groups.truncate(most);
        groups
    }

    /// Whether its messages may be of different queues.
    pub(crate) fn names_queues(&self) -> bool {
        self.has_other_lots || self.first_lot.as_ref().is_some_and(Lot::is_foreign)
    }

    pub(crate) fn unreadable_note(&self) -> Option<String> {
        let (count, lot, flaw) = self.unreadable.as_ref()?;
        Some(format!(
            "{} cannot be read whole ({}). {}",
            words::messages(*count),
            words::safe(flaw),
            unreadable_remedy(lot)
        ))
    }
}

pub(crate) fn unreadable_remedy(lot: &Lot) -> String {
    let queue = lot.argument();
    format!(
        "A replay leaves such a message parked.\n  \
         Remove it:        dlx purge {queue} --reason unreadable --save unreadable.jsonl\n  \
         Mend and resend:  dlx replay {queue} --from unreadable.jsonl"
    )
}
