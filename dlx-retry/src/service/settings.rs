//! How one service runs its handler.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lapin::types::{AMQPValue, FieldTable};
use tower::BoxError;

use super::ordering::KeyOf;
use crate::engine::OutageSettings;
use crate::format::topology::{Topology, check_key, check_name};
use crate::handler::{Context, HandlerResult, Message, RouteSettings, Selector};
use crate::model::{Cause, Error, Outcome, Policy, Queue};

type ParkedHook =
    Arc<dyn Fn(Message, Cause) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;
type OutcomeHook = Arc<dyn Fn(&Message, Outcome, Option<&str>) + Send + Sync>;

/// A layer's concurrency. The layers inside it, and the user's loop, limit how many run at once.
pub(super) const UNKNOWN_CONCURRENCY: usize = usize::MAX;

const DEFAULT_CONCURRENCY: usize = 16;
/// Wide enough for several keys to choose from. All of it has to be moved after a crash.
const ORDERED_PREFETCH: usize = 64;
const MOST_PREFETCH: usize = u16::MAX as usize;

#[derive(Clone)]
pub(crate) struct Settings {
    /// One, unless there is a selector. The first one's delays make the ladder.
    pub(crate) routes: Vec<RouteSettings>,
    pub(super) selector: Option<Arc<Selector>>,
    pub(crate) context: Context,
    pub(super) concurrency: Option<usize>,
    pub(super) prefetch: Option<usize>,
    /// These two are for `basic.consume`.
    pub(crate) tag: Option<String>,
    pub(super) arguments: Vec<(String, AMQPValue)>,
    pub(super) key_of: Option<KeyOf>,
    pub(crate) outage: Option<OutageSettings>,
    pub(super) on_parked: Option<ParkedHook>,
    pub(super) on_outcome: Vec<OutcomeHook>,
}

impl Settings {
    pub(super) fn new(routes: Vec<RouteSettings>) -> Self {
        Self {
            routes,
            selector: None,
            context: Context::default(),
            concurrency: None,
            prefetch: None,
            tag: None,
            arguments: Vec::new(),
            key_of: None,
            outage: None,
            on_parked: None,
            on_outcome: Vec::new(),
        }
    }

    /// How many calls run at once.
    pub(super) fn concurrency(&self) -> usize {
        self.concurrency.unwrap_or(DEFAULT_CONCURRENCY)
    }

    pub(super) fn largest_batch(&self) -> Option<usize> {
        self.batch_sizes().max()
    }

    pub(crate) fn prefetch(&self) -> usize {
        let one_of_each: usize = self.batch_sizes().sum();
        let for_batches = match self.concurrency {
            // One fills while another runs.
            None => 2 * one_of_each,
            Some(calls) => one_of_each.max(calls.saturating_mul(self.largest_batch().unwrap_or(0))),
        };
        let for_keys = self.key_of.as_ref().map_or(0, |_| ORDERED_PREFETCH);
        let wanted = self.concurrency().max(for_batches).max(for_keys);
        self.prefetch.unwrap_or(wanted.min(MOST_PREFETCH))
    }

    /// The timeout of the route that has the longest.
    pub(super) fn longest_timeout(&self) -> Duration {
        let timeouts = self.routes.iter().map(|route| route.policy.timeout);
        timeouts.max().unwrap_or_default()
    }

    pub(super) fn topology(&self, queue: &Queue) -> Result<Topology, Error> {
        let checked = || {
            self.selector.iter().try_for_each(|it| it.check())?;
            self.each_route(|route| route.policy.check())
        };
        checked().map_err(|error| error.on_queue(queue.name()))?;
        let mut policies = self.routes.iter().map(|route| &route.policy);
        let first = policies.next().cloned().unwrap_or_else(Policy::default);
        let mut topology = Topology::new(queue.clone(), &first)?;
        policies.for_each(|policy| topology.add_route(policy));
        topology.is_ordered = self.key_of.is_some();
        Ok(topology)
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        for (name, count) in [
            ("concurrency", self.concurrency()),
            ("prefetch", self.prefetch()),
        ] {
            if !(1..=MOST_PREFETCH).contains(&count) {
                return Err(Error::invalid(format!("`{name}` is from 1 to 65535")));
            }
        }
        if let Some(size) = self.largest_batch().filter(|size| *size > self.prefetch()) {
            return Err(Error::invalid(format!(
                "a batch of {size} can never fill with a prefetch of {}; leave `prefetch` out, and \
                 it follows the batch size",
                self.prefetch()
            )));
        }
        if (self.outage).is_some_and(|outage| !(2..=10_000).contains(&outage.threshold)) {
            return Err(Error::invalid(
                "`pause_on_outage` is from 2 to 10000, since one failure is no outage",
            ));
        }
        if self.outage.is_some() && self.key_of.is_some() {
            return Err(Error::invalid(
                "`pause_on_outage` tells an outage from bad messages by trying later ones, which \
                 `ordered_by` forbids; to outlast an outage, give the policy more retries, or \
                 return `Failure::postpone`",
            ));
        }
        check_key("the tag", self.tag.as_deref().unwrap_or_default(), 255)?;
        for (name, _) in &self.arguments {
            check_name("a consumer argument's name", name, 255)?;
        }
        self.check_routes()
    }

    /// The settings must have passed their check.
    pub(crate) fn arguments(&self) -> FieldTable {
        let mut table = FieldTable::default();
        for (name, value) in &self.arguments {
            table.insert(name.as_str().into(), value.clone());
        }
        table
    }

    pub(super) fn check_routes(&self) -> Result<(), Error> {
        self.each_route(|route| route.needs.check(&route.policy, &self.context))
    }

    fn batch_sizes(&self) -> impl Iterator<Item = usize> {
        self.routes.iter().filter_map(RouteSettings::batch_size)
    }

    fn each_route(&self, check: impl Fn(&RouteSettings) -> Result<(), Error>) -> Result<(), Error> {
        self.routes.iter().try_for_each(|route| {
            check(route).map_err(|error| match &route.name {
                Some(name) => error.context(format!("route '{name}'")),
                None => error,
            })
        })
    }
}

pub(super) fn parked_hook<F>(
    hook: impl Fn(Message, Cause) -> F + Send + Sync + 'static,
) -> ParkedHook
where
    F: Future<Output: HandlerResult> + Send + 'static,
{
    Arc::new(move |message, cause| hook(message, cause).map(HandlerResult::into_result).boxed())
}
