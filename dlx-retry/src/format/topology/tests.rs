use super::*;
use crate::model::ErrorKind;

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
fn the_queues_of_an_ordered_consumer_are_format_1() {
    let mut topology = Topology::new("orders", &Policy::default()).unwrap();
    topology.is_ordered = true;
    let definitions: serde_json::Value = serde_json::from_str(&topology.definitions("/")).unwrap();
    let find = |list: &str, field: &str, name: &str| {
        let mut all = definitions[list].as_array().unwrap().iter();
        all.find(|it| it[field] == name).expect(name).clone()
    };
    let turn = serde_json::json!({
        "x-queue-type": "quorum", "x-overflow": "reject-publish", "x-delivery-limit": 2147483647,
    });
    let mut ordered = turn.clone();
    ordered["x-single-active-consumer"] = true.into();
    ordered["x-consumer-timeout"] = 90_000_000.into();
    ordered["x-dead-letter-exchange"] = "orders.dlx".into();
    ordered["x-dead-letter-strategy"] = "at-least-once".into();
    assert_eq!(
        find("queues", "name", "orders.wait.turn")["arguments"],
        turn
    );
    assert_eq!(
        find("queues", "name", "orders.wait.ordered")["arguments"],
        ordered
    );
    let sign = find("bindings", "source", "orders.return.ordered");
    assert_eq!(sign["destination"], "orders.wait.ordered");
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
    let all = Topology::new(Queue::existing("q".repeat(220)), &policy)
        .unwrap()
        .chosen_delays(Duration::MAX)
        .all();
    let names = all
        .queues
        .iter()
        .map(|part| &part.name)
        .chain(all.exchanges.iter().map(|part| &part.name));
    assert_eq!(names.map(String::len).max(), Some(253));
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

#[test]
fn definitions_park_what_is_rejected_only_where_there_is_no_ladder() {
    let destinations = |topology: Topology| -> Vec<String> {
        let [rejected, _] = topology.ways_to_park_rejected();
        let bindings = topology.all().bindings.into_iter();
        bindings
            .filter(|binding| binding.arguments == rejected.arguments)
            .map(|binding| binding.destination)
            .collect()
    };
    let topology = |queue| Topology::new(queue, &Policy::default()).unwrap();
    for (queue, destination) in [
        (Queue::new("q"), "q.retry"),
        (Queue::existing("q"), "q.parked"),
        (Queue::new("q").classic(), "q.parked"),
        (Queue::new("q").overflow(Overflow::DropHead), "q.parked"),
        (
            Queue::existing("q").park_to(Exchange::fanout("e")),
            "q.forward",
        ),
    ] {
        assert_eq!(destinations(topology(queue)), [destination]);
    }
    assert!(destinations(topology(Queue::new("q")).before_3_13_3()).is_empty());
}

#[test]
fn a_binding_suits_the_types_on_which_it_means_what_it_says() {
    let bind = |exchange, key| Queue::new("q").bind(exchange, key);
    let with = |exchange, name| Queue::new("q").bind_with(exchange, "", [(name, 1)]);
    for (queue, suited) in [
        (bind(Exchange::topic("e"), "order.*"), "topic"),
        (bind(Exchange::topic("e"), "order.paid"), "direct topic"),
        (bind(Exchange::topic("e"), "#"), "topic fanout headers"),
        (bind(Exchange::direct("e"), "paid*"), "direct topic"),
        (bind(Exchange::direct("e"), "order.*"), "direct"),
        (bind(Exchange::fanout("e"), ""), "fanout headers"),
        (bind(Exchange::headers("e"), ""), "fanout headers"),
        (bind(Exchange::existing("e"), "order.#"), "topic"),
        (bind(Exchange::existing("e"), "paid"), "direct topic fanout"),
        (
            bind(Exchange::existing("e"), ""),
            "direct topic fanout headers",
        ),
        (with(Exchange::existing("e"), "format"), "headers"),
        (
            with(Exchange::existing("e"), "x-plugin"),
            "direct topic fanout headers",
        ),
    ] {
        let inlet = &queue.bindings[0];
        let suits = EXCHANGE_TYPES
            .into_iter()
            .filter(|kind| inlet.misfit(kind).is_none());
        assert_eq!(Vec::from_iter(suits).join(" "), suited, "{inlet:?}");
        assert_eq!(inlet.misfit("x-delayed-message"), None);
    }
}

#[test]
fn a_binding_that_cannot_suit_a_known_type_is_refused_without_a_broker() {
    let queue = || Queue::new("q");
    for (queue, cause) in [
        (
            queue().bind(Exchange::topic("amq.direct"), "a.*"),
            "is a direct exchange",
        ),
        (
            queue().bind(Exchange::existing("amq.match"), "a"),
            "is a headers exchange",
        ),
        (queue().bind(Exchange::headers("e"), "a"), "bind_with"),
        (
            queue().bind_with(Exchange::topic("e"), "a", [("b", 1)]),
            "ignores headers",
        ),
        (
            queue().bind_with(Exchange::headers("e"), "", [("x-b", 1)]),
            "skips the argument x-b",
        ),
    ] {
        let refusal = refusal(queue);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_bindings_arguments_are_in_the_definitions_and_the_table() {
    let queue = Queue::new("q").bind_with(Exchange::headers("e"), "", [("format", text("pdf"))]);
    let topology = Topology::new(queue, &Policy::default()).unwrap();
    assert!(topology.definitions("/").contains(r#""format": "pdf""#));
    assert!(topology.table().contains("format=pdf"));
}
