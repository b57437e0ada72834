//! One handler of a running service. A router has several.

use std::ops::Deref;

use super::batcher::Batcher;
use super::metrics::Metrics;
use crate::format::schedule::Schedule;
use crate::format::topology::Topology;
use crate::handler::RouteSettings;

pub(super) struct ActiveRoute {
    settings: RouteSettings,
    pub(super) schedule: Schedule,
    pub(super) metrics: Metrics,
    pub(super) batcher: Batcher,
}

impl ActiveRoute {
    pub(super) fn new(settings: RouteSettings, topology: &Topology) -> Self {
        Self {
            schedule: topology.schedule.of_route(&settings.policy),
            metrics: Metrics::new(&topology.names.work, settings.name.as_deref()),
            batcher: Batcher::default(),
            settings,
        }
    }
}

impl Deref for ActiveRoute {
    type Target = RouteSettings;

    fn deref(&self) -> &RouteSettings {
        &self.settings
    }
}
