//! The faults of a run, from its seed.

use std::time::Duration;

use crate::cluster::NODES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Worker(InWorker),
    Cluster(InCluster),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InWorker {
    Kill,
    Deploy,
    SwapSchedule,
    Cut,
    LosePublish,
    Stall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InCluster {
    KillNode,
    Partition,
    Restart,
    MemoryAlarm,
    DiskAlarm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fault {
    pub(crate) kind: Kind,
    /// The worker or the node: there are as many of each.
    pub(crate) target: usize,
    /// How long it lasts, if it is of a kind that lasts.
    pub(crate) hold: Duration,
    /// How far into its burst of messages it strikes, as a share.
    pub(crate) onset: f64,
}

/// How often each kind comes, once each has come once. The slow ones are rare.
const WEIGHTS: [(Kind, usize); 11] = [
    (Kind::Worker(InWorker::Cut), 4),
    (Kind::Worker(InWorker::LosePublish), 2),
    (Kind::Cluster(InCluster::KillNode), 3),
    (Kind::Worker(InWorker::SwapSchedule), 4),
    (Kind::Worker(InWorker::Stall), 3),
    (Kind::Cluster(InCluster::Partition), 1),
    (Kind::Cluster(InCluster::MemoryAlarm), 1),
    (Kind::Worker(InWorker::Deploy), 3),
    (Kind::Cluster(InCluster::Restart), 1),
    (Kind::Cluster(InCluster::DiskAlarm), 1),
    (Kind::Worker(InWorker::Kill), 7),
];

/// Long enough for heartbeats to give the connection up.
const LONG_STALL: Duration = Duration::from_secs(45);

pub(crate) fn draw(count: u32, rng: &mut fastrand::Rng) -> Vec<Fault> {
    let one_each = WEIGHTS.iter().map(|&(kind, _)| kind);
    let weighted = WEIGHTS
        .iter()
        .flat_map(|&(kind, weight)| std::iter::repeat_n(kind, weight));
    let mut kinds: Vec<_> = one_each
        .chain(weighted.cycle())
        .take(count as usize)
        .collect();
    rng.shuffle(&mut kinds);
    let fault = |kind| Fault {
        kind,
        target: rng.usize(..NODES),
        hold: match kind {
            Kind::Worker(InWorker::Stall) if rng.u8(..3) == 0 => LONG_STALL,
            _ => Duration::from_millis(rng.u64(1000..5000)),
        },
        onset: 0.2 + 0.6 * rng.f64(),
    };
    kinds.into_iter().map(fault).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;

    use super::*;

    #[test]
    fn eleven_faults_are_one_of_each_kind() {
        let faults = draw(11, &mut Rng::with_seed(1));
        let kinds: BTreeSet<_> = faults.iter().map(|fault| fault.kind).collect();
        assert_eq!(kinds.len(), 11);
    }

    #[test]
    fn the_seed_decides_the_plan() {
        let plan = |seed| draw(100, &mut Rng::with_seed(seed));
        assert_eq!(plan(1).len(), 100);
        assert_eq!(plan(1), plan(1));
        assert_ne!(plan(1), plan(2));
    }
}
