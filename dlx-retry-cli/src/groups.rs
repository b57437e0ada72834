//! Counts messages by what went wrong.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::hash::Hasher;
use std::time::SystemTime;

use dlx_retry::parking_lot::{Id, Parked};

use crate::table::Table;
use crate::words;

/// Bounds memory when errors don't fold.
const MAX_GROUPS: usize = 2000;
const GROUPS_SHOWN: usize = 30;
const ROUTES_SHOWN: usize = 3;

/// A short name for a group's text, the same in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// How many could not be read whole, and the first one's flaw.
    unreadable: Option<(u64, String)>,
}

struct Group {
    count: u64,
    reasons: BTreeSet<&'static str>,
    /// The first few, since a header can hold anything.
    routes: BTreeSet<String>,
    oldest: Option<SystemTime>,
    newest: Option<SystemTime>,
    example: Id,
    /// A kind says little by itself.
    example_error: Option<String>,
}

impl Group {
    fn routes(&self) -> String {
        let mut routes = Vec::from_iter(self.routes.iter().map(String::as_str));
        if let Some(one_too_many) = routes.get_mut(ROUTES_SHOWN) {
            *one_too_many = "…";
        }
        routes.join(",")
    }
}

impl Groups {
    pub(crate) fn add(&mut self, message: &Parked) {
        self.total += 1;
        if !message.is_readable() {
            let (count, _) = self.unreadable.get_or_insert((0, message.error.clone()));
            *count += 1;
        }
        let text = message.group().into_owned();
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&text) {
            return;
        }
        let group = self.groups.entry(text).or_insert_with(|| Group {
            count: 0,
            reasons: BTreeSet::new(),
            routes: BTreeSet::new(),
            oldest: None,
            newest: None,
            example: message.id,
            example_error: message.kind.as_ref().map(|_| message.error.clone()),
        });
        group.count += 1;
        group.reasons.insert(message.reason.as_str());
        if group.routes.len() <= ROUTES_SHOWN {
            group.routes.extend(message.route.clone());
        }
        group.oldest = group.oldest.into_iter().chain(message.parked_at).min();
        group.newest = group.newest.max(message.parked_at);
    }

    /// The largest groups first.
    pub(crate) fn table(&self, now: SystemTime) -> String {
        let mut groups: Vec<_> = self.groups.iter().collect();
        groups.sort_by_key(|(text, group)| (Reverse(group.count), *text));
        groups.truncate(GROUPS_SHOWN);
        let has_routes = groups.iter().any(|(_, group)| !group.routes.is_empty());
        let mut columns = vec!["GROUP", "COUNT", "AGE", "REASON", "EXAMPLE"];
        columns.extend(has_routes.then_some("ROUTE").into_iter().chain(["ERROR"]));
        let mut table = Table::new(&columns).numbers(1..2);
        for (text, group) in &groups {
            let age = |time: Option<_>| time.map_or("?".into(), |time| words::age(time, now));
            let mut ages = vec![age(group.newest), age(group.oldest)];
            ages.dedup();
            let mut row = vec![
                GroupId::of(text).to_string(),
                words::number(group.count),
                ages.join("-"),
                Vec::from_iter(group.reasons.iter().copied()).join(","),
                group.example.to_string(),
            ];
            row.extend(has_routes.then(|| group.routes()));
            row.push(match &group.example_error {
                Some(error) => format!("[{text}] {error}"),
                None => text.to_string(),
            });
            table.row(row);
        }
        let shown: u64 = groups.iter().map(|(_, group)| group.count).sum();
        match self.total - shown {
            0 => table.to_string(),
            rest => format!(
                "{table}\nand {} in other groups; narrow the list with a filter",
                words::messages(rest)
            ),
        }
    }

    pub(crate) fn unreadable_note(&self, queue: &str) -> Option<String> {
        let (count, flaw) = self.unreadable.as_ref()?;
        Some(format!(
            "{} cannot be read whole ({}). {}",
            words::messages(*count),
            words::safe(flaw),
            unreadable_remedy(queue)
        ))
    }
}

pub(crate) fn unreadable_remedy(queue: &str) -> String {
    let queue = words::shell(queue);
    format!(
        "A replay leaves such a message parked.\n  \
         Remove it:        dlx purge {queue} --reason unreadable --save unreadable.jsonl\n  \
         Mend and resend:  dlx replay {queue} --from unreadable.jsonl"
    )
}
