use super::*;
use crate::ErrorKind;

fn refusal(queue: impl Into<Queue>) -> String {
    let error = Topology::new(queue, &Policy::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    error.to_string()
}

/// Brokers hold these names and arguments. A change here needs a migration.
#[test]
fn the_stored_topology_is_format_1() {
    let policy = Policy::default().jitter(0.1);
    let queue = Queue::new("orders").bind(Exchange::topic("events"), "order.*");
    let definitions = Topology::new(queue, &policy).unwrap().definitions("/");
    let parse = |json: &str| serde_json::from_str::<serde_json::Value>(json).unwrap();
    assert_eq!(
        parse(&definitions),
        parse(include_str!("format-1.json")),
        "{definitions}"
    );
}

#[test]
fn no_setting_of_the_policy_changes_the_work_queue() {
    let other = Policy::default()
        .backoff("1s".parse().unwrap())
        .retries(99)
        .crashes(9)
        .timeout(MAX_TIMEOUT);
    let work_queue = |policy| Topology::new("orders", policy).unwrap().work_queue();
    assert_eq!(work_queue(&other), work_queue(&Policy::default()));
}

#[test]
fn the_longest_names_fit() {
    let delays = vec!["29d23h59m59s999ms"; 32].join(",");
    let policy = Policy::default()
        .backoff(delays.parse().unwrap())
        .jitter(1.0);
    let all = Topology::new("q".repeat(220), &policy)
        .unwrap()
        .chosen_delays(Duration::MAX)
        .all();
    let names = all
        .queues
        .iter()
        .map(|part| &part.name)
        .chain(all.exchanges.iter().map(|part| &part.name));
    assert_eq!(names.map(String::len).max(), Some(247));
}

#[test]
fn a_name_that_cannot_work_is_refused_with_the_cause() {
    assert!(refusal("q".repeat(250)).contains("250 bytes long, and the limit is 220"));
    assert!(refusal("").contains("is empty"));
    assert!(refusal("orders\r\n").contains(r"control character: 'orders\r\n'"));
    assert!(refusal("amq.gen-1").contains("reserved"));
    assert!(
        refusal(Queue::new("q").bind(Exchange::topic("e"), "k".repeat(256))).contains("256 bytes")
    );
}

#[test]
fn a_setting_that_could_lose_messages_or_do_nothing_is_refused() {
    assert!(refusal(Queue::new("q").argument("x-expires", 1)).contains("takes its messages"));
    assert!(refusal(Queue::existing("q").max_length(1)).contains("no effect"));
    assert!(refusal(Queue::new("q").overflow(Overflow::RejectPublishDlx)).contains("classic"));
}

#[test]
fn parking_may_not_lead_back_to_the_work_queue() {
    let events = || Exchange::topic("events");
    let queue = || Queue::new("q").bind(events(), "order.#");
    assert!(refusal(queue().park_to(events())).contains("routed back"));
    assert!(refusal(queue().park_to_key(events(), "order.dead.letter")).contains("routed back"));
    assert!(
        Topology::new(
            queue().park_to_key(events(), "dead.order"),
            &Policy::default()
        )
        .is_ok()
    );
}
