//! The ways in which the broker drops messages from a work queue by itself.

use serde_json::{Value, json};

use super::Finding;
use super::Level::{Danger, Warning};
use super::ours::{self, NO_LIMIT};
use super::target::Target;
use crate::management::{Definition, Layer, Queue, Snapshot};

/// Also gives the keys that its policy should gain.
pub(super) fn audit(snapshot: &Snapshot, target: &Target) -> (Vec<Finding>, Definition) {
    let Some(queue) = target.queue() else {
        return Default::default();
    };
    let work = WorkQueue {
        snapshot,
        target,
        queue,
    };
    let mut findings = work.lifetime();
    let (finding, keys) = work.dead_letters().unzip();
    findings.extend(finding);
    if let Some(held) = queue.held().filter(|held| *held > 0) {
        findings.push(Warning.finding(
            &queue.name,
            format!("dead letters that their next queue has yet to confirm: {held}"),
            "if that lasts, look for a missing or full queue; once there is room, the broker \
             sends them within about six minutes",
        ));
    }
    (findings, keys.unwrap_or_default())
}

struct WorkQueue<'a> {
    snapshot: &'a Snapshot,
    target: &'a Target<'a>,
    queue: &'a Queue,
}

impl WorkQueue<'_> {
    /// A queue that is deleted dead-letters nothing, and no policy undoes these settings.
    fn lifetime(&self) -> Vec<Finding> {
        let queue = self.queue;
        let lifetimes = [
            (
                !queue.durable,
                "it is not durable, so a broker restart deletes it",
            ),
            (
                queue.auto_delete || queue.exclusive == Some(true),
                "it is deleted when its consumers leave",
            ),
            (
                queue.argument("expires").is_some(),
                "it has x-expires, so it is deleted when unused",
            ),
        ];
        let remedy = "no policy changes that: drain it, and declare it again as a durable queue \
                      with neither auto-delete nor x-expires";
        let applying = lifetimes.into_iter().filter(|(applies, _)| *applies);
        let problems = applying.map(|(_, problem)| format!("{problem}, with its messages"));
        problems
            .map(|it| Danger.finding(&queue.name, it, remedy))
            .collect()
    }

    fn dead_letters(&self) -> Option<(Finding, Definition)> {
        let (work, causes) = (&self.queue.name, self.causes());
        let lack = match self.word("dead-letter-exchange") {
            None => "it has no dead-letter exchange".into(),
            Some(name) if !self.is_parking(name) && !self.leads_somewhere(name) => {
                format!("its dead-letter exchange '{name}' is missing, or leads to no queue")
            }
            Some(name) => return self.at_most_once(name, &causes),
        };
        let (level, dropped) = match (causes.is_empty(), self.has_default_delivery_limit()) {
            (false, _) => (
                Danger,
                format!("messages that {causes}, returning retries included"),
            ),
            (true, false) => (Warning, "a message whose own expiration passes".into()),
            (true, true) => (
                Warning,
                "a message whose own expiration passes, or that is redelivered 20 times".into(),
            ),
        };
        let (remedy, keys) = match self.queue.argument("dead-letter-exchange") {
            Some(_) => (
                "declare that exchange and bind a queue to it; no policy outranks the argument",
                Definition::new(),
            ),
            None => (
                "have them parked by the policy below, which --fix sets",
                self.parking_keys(),
            ),
        };
        let problem = format!("{lack}, so the broker drops {dropped}");
        Some((level.finding(work, problem, remedy), keys))
    }

    fn at_most_once(&self, exchange: &str, causes: &str) -> Option<(Finding, Definition)> {
        let certain = self.is_quorum()
            && self.word("dead-letter-strategy") == Some("at-least-once")
            && self.overflow() == "reject-publish";
        if certain || causes.is_empty() {
            return None;
        }
        // Someone else's exchange may leave some unrouted, which the queue would then hold for ever.
        let keys = Some(self.at_least_once_keys()).filter(|_| self.is_parking(exchange));
        let keys = keys.unwrap_or_default();
        let remedy = if keys.is_empty() {
            "use a quorum queue with dead-letter-strategy at-least-once and overflow reject-publish"
        } else {
            "make that at least once by the policy below, which --fix sets"
        };
        let problem = format!(
            "it dead-letters at most once, so a broker crash can lose messages that {causes}"
        );
        Some((Warning.finding(&self.queue.name, problem, remedy), keys))
    }

    /// What makes the broker dead-letter a message, in words.
    fn causes(&self) -> String {
        let target = self.target;
        // Before 4.0, a negative limit is not none: it is reached at once.
        let lowest = if self.snapshot.is_before((4, 0)) {
            i64::MIN
        } else {
            0
        };
        let mut limits = target.numbers("delivery-limit");
        let causes = [
            (
                target.numbers("message-ttl").next().is_some(),
                "outlive its message-ttl",
            ),
            (
                target.has_length_limit() && self.overflow() == "drop-head",
                "are pushed out when it is full",
            ),
            (
                self.is_quorum() && limits.any(|limit| (lowest..NO_LIMIT).contains(&limit)),
                "reach its delivery-limit",
            ),
        ];
        let causes = causes.into_iter().filter(|(applies, _)| *applies);
        causes
            .map(|(_, cause)| cause)
            .collect::<Vec<_>>()
            .join(" or ")
    }

    fn parking_keys(&self) -> Definition {
        let work = &self.queue.name;
        let mut keys = self.at_least_once_keys();
        let mut set =
            |key: &str, suffix| keys.insert(key.into(), json!(format!("{work}.{suffix}")));
        if ours::dead_letter_exchange(self.snapshot, work) {
            set("dead-letter-exchange", "dlx");
        } else {
            set("dead-letter-exchange", "move");
            set("dead-letter-routing-key", "parked");
        }
        keys
    }

    /// None where they would not hold, or would make a full queue refuse its publishers.
    fn at_least_once_keys(&self) -> Definition {
        let allows = |set: Option<&Value>, word| set.is_none_or(|set| set == word);
        let possible = self.is_quorum()
            && allows(self.queue.argument("dead-letter-strategy"), "at-least-once")
            && allows(
                self.target.by_layer(Layer::Operator, "overflow"),
                "reject-publish",
            )
            && (!self.target.has_length_limit() || self.overflow() == "reject-publish");
        let keys = [
            ("dead-letter-strategy", "at-least-once"),
            ("overflow", "reject-publish"),
        ];
        let keys = keys.into_iter().filter(|_| possible);
        keys.map(|(key, word)| (key.into(), word.into())).collect()
    }

    /// Whether this dead-letter exchange is our way into the parking lot.
    fn is_parking(&self, exchange: &str) -> bool {
        let work = &self.queue.name;
        let key = self
            .word("dead-letter-routing-key")
            .and_then(|it| it.strip_prefix(work));
        match exchange.strip_prefix(work) {
            Some(".dlx") => ours::dead_letter_exchange(self.snapshot, work),
            Some(".move") => key == Some(".parked"),
            _ => false,
        }
    }

    fn leads_somewhere(&self, name: &str) -> bool {
        let (snapshot, key) = (self.snapshot, self.word("dead-letter-routing-key"));
        if name.is_empty() {
            return key.is_some_and(|key| snapshot.queue(key).is_some());
        }
        snapshot.exchange(name).is_some_and(|exchange| {
            let key = key.filter(|_| exchange.kind == "direct");
            let mut bindings = snapshot.bindings_from(name);
            let mut policies = snapshot.policies.iter();
            bindings.any(|binding| key.is_none_or(|key| key == binding.routing_key))
                || exchange.alternate().is_some()
                || policies.any(|policy| {
                    exchange.applied_policy.iter().flatten().eq([&policy.name])
                        && policy.definition.contains_key("alternate-exchange")
                })
        })
    }

    fn is_quorum(&self) -> bool {
        self.queue.kind == "quorum"
    }

    fn has_default_delivery_limit(&self) -> bool {
        let is_set = self.target.numbers("delivery-limit").next().is_some();
        self.is_quorum() && !is_set && !self.snapshot.is_before((4, 0))
    }

    /// A setting for which the argument beats the policy.
    fn word(&self, key: &str) -> Option<&str> {
        let argument = self.queue.argument(key);
        argument.or(self.target.by_policy(key))?.as_str()
    }

    fn overflow(&self) -> &str {
        let word = self.word("overflow").unwrap_or("drop-head");
        if !self.is_quorum() {
            return word;
        }
        // A quorum queue lets the policy win, and has no `reject-publish-dlx`.
        match self
            .target
            .by_policy("overflow")
            .and_then(Value::as_str)
            .unwrap_or(word)
        {
            "reject-publish" => "reject-publish",
            _ => "drop-head",
        }
    }
}
