//! RabbitMQ's management API. It is only ever read.

mod client;
mod objects;

use std::time::{Duration, Instant};

use dlx_retry::Role;

use self::client::Client;
pub(crate) use self::objects::{Binding, Queue, Snapshot};
use crate::broker::Broker;
use crate::exit::{Code, Outcome};

const QUEUE_COLUMNS: &str = "?columns=name,type,durable,auto_delete,exclusive,arguments,policy,\
    operator_policy,effective_policy_definition,consumers,messages,messages_ready,\
    messages_unacknowledged,messages_dlx";
/// A new queue's policy is reported with its first statistics, by default within 5 seconds.
const STATISTICS_PATIENCE: Duration = Duration::from_secs(15);
const STATISTICS_POLL: Duration = Duration::from_millis(500);

pub(crate) struct Management {
    client: Client,
}

impl Management {
    /// `None` without `--management`.
    pub(crate) fn new(broker: &Broker) -> Outcome<Option<Self>> {
        let client = broker
            .management
            .as_deref()
            .map(|url| Client::new(url, broker));
        Ok(client.transpose()?.map(|client| Self { client }))
    }

    pub(crate) fn queues(&self) -> Outcome<Vec<Queue>> {
        self.client.list("queues", QUEUE_COLUMNS)
    }

    /// Refuses a name that has no parking lot.
    pub(crate) fn require<'a>(&self, queues: &[Queue], work: &'a str) -> Outcome<&'a str> {
        let family = family(queues, work);
        if family.iter().any(|(role, _)| *role == Role::ParkingLot) {
            Ok(work)
        } else {
            Err(self.unknown(queues, &format!("{work}.parked")))
        }
    }

    /// Everything that an audit of `work` needs.
    pub(crate) fn snapshot(&self, work: &str) -> Outcome<Snapshot> {
        let began = Instant::now();
        let queues = loop {
            let queues = self.queues()?;
            let family = family(&queues, work);
            if family.is_empty() {
                return Err(self.unknown(&queues, work));
            }
            let known = family.iter().all(|(_, queue)| queue.policy_is_known());
            if known || began.elapsed() > STATISTICS_PATIENCE {
                break queues;
            }
            std::thread::sleep(STATISTICS_POLL);
        };
        Ok(Snapshot {
            vhost: self.client.vhost.clone(),
            queues,
            exchanges: self
                .client
                .list("exchanges", "?columns=name,arguments,policy")?,
            bindings: self.client.list("bindings", "")?,
            // Some versions show these only to a policymaker.
            policies: self.client.list("policies", "").ok(),
        })
    }

    fn unknown(&self, queues: &[Queue], name: &str) -> crate::exit::Exit {
        let known = match &work_queues(queues)[..] {
            [] => "no queue there has a parking lot".into(),
            names if names.len() > 10 => "`dlx status` lists the work queues".into(),
            names => format!("these have a parking lot: {}", names.join(", ")),
        };
        let vhost = &self.client.vhost;
        Code::NotFound.because(format!(
            "there is no queue '{name}' in the vhost '{vhost}'; {known}"
        ))
    }
}

/// Other tools name queues `.parked` too, but don't put `.suspects` beside them.
pub(crate) fn work_queues(queues: &[Queue]) -> Vec<&str> {
    let before = |suffix| {
        let names = queues
            .iter()
            .filter_map(|queue| queue.name.strip_suffix(suffix));
        names.collect::<std::collections::BTreeSet<_>>()
    };
    before(".parked")
        .intersection(&before(".suspects"))
        .copied()
        .collect()
}

/// The work queue and the queues beside it, in order.
pub(crate) fn family<'a>(queues: &'a [Queue], work: &str) -> Vec<(Role, &'a Queue)> {
    let mut family: Vec<_> = queues
        .iter()
        .filter_map(|queue| Some((Role::of(work, &queue.name)?, queue)))
        .collect();
    family.sort_by_key(|(role, _)| *role);
    family
}
