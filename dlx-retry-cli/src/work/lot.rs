//! Which parking lots a command is about: by name, by pattern, or someone else's.

use wildmatch::WildMatch;

use crate::broker::Broker;
use crate::exit::{Code, Exit, Outcome};
use crate::management::{self, Management, Queue};
use crate::words;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Lot {
    /// By its work queue's name.
    Ours(String),
    /// A dead-letter queue that dlx-retry didn't make.
    Foreign(String),
}

#[derive(clap::Args, Clone, Default)]
pub(crate) struct Lots {
    /// Work queues, or with --management patterns such as 'blocks.*'
    #[arg(value_name = "QUEUE")]
    pub(crate) queues: Vec<String>,

    /// A dead-letter queue that dlx-retry didn't make, or a pattern for several
    #[arg(long, value_name = "NAME")]
    pub(crate) dlq: Vec<String>,
}

impl Lot {
    /// As the operator gives it.
    pub(crate) fn name(&self) -> &str {
        let (Self::Ours(name) | Self::Foreign(name)) = self;
        name
    }

    /// The queue that holds the messages.
    pub(crate) fn queue(&self) -> String {
        match self {
            Self::Ours(work) => format!("{work}.parked"),
            Self::Foreign(name) => name.clone(),
        }
    }

    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self, Self::Foreign(_))
    }

    /// For a command that the reader may paste.
    pub(crate) fn argument(&self) -> String {
        let option = if self.is_foreign() { "--dlq " } else { "" };
        format!("{option}{}", words::shell(self.name()))
    }

    fn may_be_a_pattern(&self) -> bool {
        self.name().contains(['*', '?'])
    }

    /// Itself if it exists or is no pattern, and otherwise those that it matches.
    fn expand(self, queues: &[Queue]) -> Outcome<Vec<Self>> {
        let names = [self.name(), &self.queue()].map(String::from);
        if !self.may_be_a_pattern() || queues.iter().any(|it| names.contains(&it.name)) {
            return Ok(vec![self]);
        }
        let work_queues = management::work_queues(queues);
        let (what, all) = match self {
            Self::Ours(_) => {
                let all = work_queues.into_iter().map(|it| Self::Ours(it.into()));
                ("work queue", Vec::from_iter(all))
            }
            Self::Foreign(_) => {
                let is_ours = |name: &str| work_queues.iter().any(|work| is_beside(work, name));
                // The locks of `dlx` itself are exclusive.
                let is_readable = |it: &&Queue| it.kind != "stream" && it.exclusive != Some(true);
                let others = queues
                    .iter()
                    .filter(is_readable)
                    .filter(|it| !is_ours(&it.name));
                let all = others.map(|it| Self::Foreign(it.name.clone()));
                ("queue", Vec::from_iter(all))
            }
        };
        let pattern = WildMatch::new(self.name());
        let mut found = Vec::from_iter(all.into_iter().filter(|it| pattern.matches(it.name())));
        if found.is_empty() {
            let name = self.name();
            return Err(Code::NotFound.because(format!("no {what} matches '{name}'")));
        }
        found.sort();
        Ok(found)
    }
}

impl Lots {
    pub(crate) fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.dlq.is_empty()
    }

    /// It asks the management API only if a name may be a pattern.
    pub(crate) fn resolve(&self, broker: &Broker) -> Outcome<Vec<Lot>> {
        if self.is_empty() {
            return Err(Code::Usage.because("name a work queue, or a queue with --dlq NAME"));
        }
        if self.as_given().any(|lot| lot.may_be_a_pattern())
            && let Some(management) = Management::new(broker)?
        {
            return self.among(&management.queues()?);
        }
        Ok(each_once(self.as_given()))
    }

    /// With no names, every work queue.
    pub(crate) fn among(&self, queues: &[Queue]) -> Outcome<Vec<Lot>> {
        if self.is_empty() {
            let all = management::work_queues(queues).into_iter();
            return Ok(all.map(|work| Lot::Ours(work.into())).collect());
        }
        let expanded = self.as_given().map(|lot| lot.expand(queues));
        Ok(each_once(expanded.collect::<Outcome<Vec<_>>>()?.concat()))
    }

    fn as_given(&self) -> impl Iterator<Item = Lot> {
        let ours = self.queues.iter().cloned().map(Lot::Ours);
        ours.chain(self.dlq.iter().cloned().map(Lot::Foreign))
    }
}

/// The error for a lot that cannot be opened, with a word on what may have been meant.
pub(crate) fn explain(lot: &Lot, error: dlx_retry::Error) -> Exit {
    let mut exit = Exit::from(error);
    if exit.code == Code::NotFound && lot.may_be_a_pattern() {
        exit.message += ". A pattern needs --management URL, since AMQP cannot list queues";
    } else if exit.code == Code::NotFound && !lot.is_foreign() && !lot.name().ends_with(".parked") {
        exit.message += ". For a dead-letter queue of your own, put --dlq before its name";
    }
    exit
}

/// Their queues, for a sentence.
pub(crate) fn describe(lots: &[Lot]) -> String {
    match lots {
        [lot] => lot.queue(),
        _ => format!("{} queues", words::number(lots.len() as u64)),
    }
}

fn is_beside(work: &str, name: &str) -> bool {
    dlx_retry::Role::of(work, name).is_some()
}

fn each_once(lots: impl IntoIterator<Item = Lot>) -> Vec<Lot> {
    let mut seen = std::collections::HashSet::new();
    Vec::from_iter(lots.into_iter().filter(|lot| seen.insert(lot.clone())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(queues: &[&str], dlq: &[&str]) -> Result<String, String> {
        let families = ["a.1", "a.2", "a.*", "b.1"]
            .into_iter()
            .flat_map(|work| ["", ".parked", ".suspects"].map(|it| format!("{work}{it}")));
        let all = families.chain(["a.dead".into(), "b.dead".into()]);
        let all = Vec::from_iter(all.map(|name| Queue {
            name,
            ..Queue::default()
        }));
        let [queues, dlq] = [queues, dlq].map(|it| it.iter().map(ToString::to_string).collect());
        let lots = Lots { queues, dlq }.among(&all).map_err(|it| it.message)?;
        Ok(Vec::from_iter(lots.iter().map(Lot::queue)).join(" "))
    }

    #[test]
    fn a_name_that_exists_is_no_pattern() {
        assert_eq!(found(&["a.*"], &[]).unwrap(), "a.*.parked");
    }

    #[test]
    fn a_pattern_gives_each_match_once() {
        let both = found(&["b.1", "?.1"], &[]);
        assert_eq!(both.unwrap(), "b.1.parked a.1.parked");
        assert_eq!(found(&[], &["*"]).unwrap(), "a.dead b.dead");
        assert_eq!(
            found(&["c*"], &[]).unwrap_err(),
            "no work queue matches 'c*'"
        );
    }
}
