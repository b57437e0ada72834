//! Counters and histograms. Every label is the queue's name, a route's, one of ours, or a `'static` kind.

use std::time::Duration;

use crate::model::Reason;

/// Without the `metrics` feature it does nothing.
pub(crate) struct Metrics(backend::Backend);

impl Metrics {
    pub(crate) fn new(queue: &str, route: Option<&str>) -> Self {
        Self(backend::Backend::new(queue, route))
    }

    pub(crate) fn attempted(&self, duration: Duration) {
        self.0.duration(duration);
    }

    pub(crate) fn handled(&self) {
        self.0.handled();
    }

    pub(crate) fn failed(&self, kind: Option<&'static str>) {
        self.0
            .count("dlx_retry_failures_total", &[kind_label(kind)], 1);
    }

    pub(crate) fn retried(&self, path: &'static str) {
        self.0
            .count("dlx_retry_retries_total", &[("path", path)], 1);
    }

    pub(crate) fn postponed(&self, kind: Option<&'static str>) {
        self.0
            .count("dlx_retry_postponed_total", &[kind_label(kind)], 1);
    }

    pub(crate) fn discarded(&self, kind: Option<&'static str>) {
        self.0
            .count("dlx_retry_discarded_total", &[kind_label(kind)], 1);
    }

    pub(crate) fn parked(&self, reason: Reason, kind: Option<&'static str>) {
        self.0.count(
            "dlx_retry_parked_total",
            &[("reason", reason.as_str()), kind_label(kind)],
            1,
        );
    }

    pub(crate) fn suspected(&self) {
        self.0.count("dlx_retry_suspects_total", &[], 1);
    }

    pub(crate) fn reply_dropped(&self) {
        self.0.count("dlx_retry_dropped_replies_total", &[], 1);
    }

    pub(crate) fn interrupted(&self) {
        self.0.count("dlx_retry_reconnects_total", &[], 1);
    }

    pub(crate) fn repaired(&self, pieces: usize) {
        self.0.count("dlx_retry_repairs_total", &[], pieces as u64);
    }

    pub(crate) fn stuck(&self, deliveries: usize) {
        self.0.gauge("dlx_retry_stuck_moves", deliveries as f64);
    }

    pub(crate) fn held_back(&self, keys: usize, messages: usize) {
        self.0.gauge("dlx_retry_held_keys", keys as f64);
        self.0.gauge("dlx_retry_held_messages", messages as f64);
    }

    pub(crate) fn stalled(&self, stalled: bool) {
        self.0
            .gauge("dlx_retry_stalled", f64::from(u8::from(stalled)));
    }

    pub(crate) fn paused(&self, paused: bool) {
        self.0
            .gauge("dlx_retry_paused", f64::from(u8::from(paused)));
    }
}

fn kind_label(kind: Option<&'static str>) -> (&'static str, &'static str) {
    ("kind", kind.unwrap_or("none"))
}

#[cfg(feature = "metrics")]
mod backend {
    use std::sync::Arc;
    use std::time::Duration;

    use metrics::{Counter, Histogram, Label, counter, gauge, histogram};

    pub(super) struct Backend {
        labels: Vec<Label>,
        // These two are looked up once, since every success touches them.
        handled: Counter,
        duration: Histogram,
    }

    impl Backend {
        pub(super) fn new(queue: &str, route: Option<&str>) -> Self {
            let label = |name, value| Label::new(name, Arc::<str>::from(value));
            let mut labels = vec![label("queue", queue)];
            labels.extend(route.map(|route| label("route", route)));
            Self {
                handled: counter!("dlx_retry_handled_total", labels.clone()),
                duration: histogram!("dlx_retry_attempt_duration_seconds", labels.clone()),
                labels,
            }
        }

        pub(super) fn handled(&self) {
            self.handled.increment(1);
        }

        pub(super) fn duration(&self, duration: Duration) {
            self.duration.record(duration);
        }

        pub(super) fn count(
            &self,
            name: &'static str,
            labels: &[(&'static str, &'static str)],
            by: u64,
        ) {
            let labels = labels.iter().map(|(key, value)| Label::new(*key, *value));
            let labels = Vec::from_iter(self.labels.iter().cloned().chain(labels));
            counter!(name, labels).increment(by);
        }

        pub(super) fn gauge(&self, name: &'static str, value: f64) {
            gauge!(name, self.labels.clone()).set(value);
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod backend {
    pub(super) struct Backend;

    impl Backend {
        pub(super) fn new(_: &str, _: Option<&str>) -> Self {
            Self
        }

        pub(super) fn handled(&self) {}

        pub(super) fn duration(&self, _: std::time::Duration) {}

        pub(super) fn count(&self, _: &str, _: &[(&str, &str)], _: u64) {}

        pub(super) fn gauge(&self, _: &str, _: f64) {}
    }
}
