//! What an administrator does and sees.

use dlx_retry::lapin::options::*;
use dlx_retry::lapin::types::{AMQPValue, FieldTable};
use dlx_retry_tests::policy_lock;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::site::{Ran, Site, text, until};

pub(crate) fn encoded(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

impl Site {
    pub(crate) fn is_at_least(&self, version: [u32; 2]) -> bool {
        let numbers = self.broker.version().split('.').take(2);
        numbers.map(|it| it.parse::<u32>().unwrap()).ge(version)
    }

    /// What the management API says.
    pub(crate) fn look_up(&self, path: &str) -> Value {
        let answer = ureq::get(format!("{}/api/{path}", self.broker.management_url()))
            .config()
            .proxy(None)
            .build()
            .header("authorization", "Basic Z3Vlc3Q6Z3Vlc3Q=")
            .call();
        serde_json::from_reader(answer.unwrap().into_body().into_reader()).unwrap()
    }

    /// Sets one of the `policies` or `operator-policies` on each name that starts with the work
    /// queue's and goes on as `rest`.
    pub(crate) async fn impose(&self, layer: &str, rest: &str, priority: u32, definition: Value) {
        let pattern = format!("^{}{rest}", self.queue);
        let applies = if layer == "policies" { "all" } else { "queues" };
        let body = json!({
            "pattern": pattern, "apply-to": applies, "priority": priority, "definition": definition,
        });
        let path = format!("{layer}/{}/{}-{priority}", self.vhost(), self.queue);
        self.put_policy(&path, body).await;
    }

    /// Makes a vhost, and gives its URL.
    pub(crate) fn add_vhost(&self, name: &str) -> String {
        let name = encoded(name);
        self.put(&format!("vhosts/{name}"), json!({}));
        let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        self.put(&format!("permissions/{name}/guest"), all);
        self.broker.url().replace("%2f", &name)
    }

    /// Declares a durable queue, with texts and numbers as its arguments.
    pub(crate) async fn add_queue(&self, name: &str, arguments: Value) {
        let mut table = FieldTable::default();
        for (key, value) in arguments.as_object().unwrap() {
            let number = || AMQPValue::LongLongInt(value.as_i64().unwrap());
            table.insert(
                key.as_str().into(),
                value.as_str().map_or_else(number, text),
            );
        }
        let options = QueueDeclareOptions::durable();
        let declared = self
            .channel
            .queue_declare(self.name(name).into(), options, table);
        declared.await.unwrap();
    }

    /// Publishes numbered messages straight to a queue.
    pub(crate) async fn fill(&self, queue: &str, count: u32) {
        for number in 0..count {
            let body = number.to_string();
            self.publish("", queue, Default::default(), body.as_bytes())
                .await;
        }
    }

    /// Takes the first message and rejects it, as another tool might. Says whether there was one.
    pub(crate) async fn reject_one(&self, queue: &str, requeue: bool) -> bool {
        let got = self
            .channel
            .basic_get(self.name(queue).into(), Default::default());
        let Some(message) = got.await.unwrap() else {
            return false;
        };
        message
            .reject(BasicRejectOptions { requeue })
            .await
            .unwrap()
    }

    /// Waits until the broker's own statistics give this as the queue's policy.
    pub(crate) async fn await_policy(&self, vhost: &str, queue: &str, definition: Value) {
        let path = format!("queues/{}/{}", encoded(vhost), encoded(&self.name(queue)));
        let holds = async || self.look_up(&path)["effective_policy_definition"] == definition;
        until(&format!("{queue} has {definition}"), holds).await;
    }

    /// Has a shell read these lines, and runs each `rabbitmqctl` in them on the broker.
    pub(crate) async fn paste(&self, lines: &str) {
        let script = format!("rabbitmqctl() {{ printf '%s\\0' \"$@\"; echo; }}\n{lines}");
        let mut shell = tokio::process::Command::new("bash");
        let read = shell.args(["-euc", &script]).output().await.unwrap();
        assert!(
            read.status.success() && !read.stdout.is_empty(),
            "{lines}\n{read:?}"
        );
        for command in String::from_utf8(read.stdout).unwrap().lines() {
            let arguments: Vec<_> = command.split_terminator('\0').collect();
            let vhost = arguments.iter().find_map(|it| it.strip_prefix("--vhost="));
            let _lock = match vhost.filter(|_| arguments[0].ends_with("_policy")) {
                Some(vhost) => Some(policy_lock::acquire(&self.broker, &encoded(vhost)).await),
                None => None,
            };
            self.broker.ctl(&arguments).await.unwrap();
        }
    }

    pub(crate) async fn fix(&self) -> Value {
        self.managed("check Q --fix --yes --json")
            .await
            .exits(0)
            .json()
    }

    pub(crate) async fn is_sound(&self) {
        let report = self.managed("check Q --json").await.exits(0).json();
        assert_eq!(
            (&report["findings"], &report["policies"]),
            (&json!([]), &json!([]))
        );
    }
}

impl Ran {
    /// The first `rabbitmqctl` command with this verb that it printed.
    pub(crate) fn command(&self, verb: &str) -> &str {
        let start = self
            .out
            .find(&format!("rabbitmqctl {verb}"))
            .expect(&self.out);
        self.out[start..].lines().next().unwrap()
    }
}
