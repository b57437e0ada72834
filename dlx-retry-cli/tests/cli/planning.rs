//! `plan` and `completions`, which need no broker.

use dlx_retry::{Exchange, Policy, Queue, Topology};

use crate::site::{Ran, Site, dlx};

async fn run(line: &str) -> Ran {
    Ran::of(dlx().args(line.split(' ')).spawn().unwrap()).await
}

#[tokio::test]
async fn the_definitions_are_those_of_the_same_queue_in_code() {
    let queue = Queue::new("orders")
        .max_length(5)
        .bind(Exchange::existing("shop"), "order.*");
    let policy = Policy::default()
        .backoff("1s,1m".parse().unwrap())
        .jitter(0.25);
    let expected = Topology::new(queue, &policy).unwrap().definitions("prod");
    let line = "plan orders --backoff 1s,1m --jitter 25% --max-length 5 --bind shop=order.* --vhost prod --json";
    assert_eq!(run(line).await.exits(0).out.trim_end(), expected);
}

#[tokio::test]
async fn the_table_and_the_chart_show_each_step() {
    let table = run("plan orders --backoff 1s,1m").await.exits(0);
    assert_eq!(table.row("orders.retry.2.1m")[1..3], ["holding", "queue"]);
    assert_eq!(
        table.row("maxlen"),
        ["orders.dlx", "orders.parked", "maxlen"]
    );

    let chart = run("plan a\"b --backoff 1s --format mermaid")
        .await
        .exits(0);
    chart
        .says("flowchart LR\n")
        .says(r#"["a#34;b.retry.1.1s"]"#)
        .says(r#"-.->|"after 1s"|"#);
}

#[tokio::test]
async fn the_table_ends_with_a_shield_even_if_the_management_api_fails() {
    const SHIELD: &str = "rabbitmqctl set_policy --vhost=prod --apply-to=queues --priority=1000";
    run("plan orders --vhost prod").await.exits(0).says(SHIELD);

    let site = Site::new().await;
    let refused = site.broker.url().replace("guest:guest", "guest:wrong");
    let line = format!("plan Q --vhost prod --url {refused}");
    let table = site.managed(&line).await.exits(0);
    table.says(SHIELD).says("were not read");
    // What may go straight to a shell is never a guess.
    let script = site.managed(&format!("{line} --format policies")).await;
    script.exits(1).never_says("rabbitmqctl");
}

#[tokio::test]
async fn a_bad_plan_is_a_usage_error() {
    run("plan orders --backoff 5")
        .await
        .exits(2)
        .says("--backoff");
    run("plan amq.orders").await.exits(2).says("reserved");
}

#[tokio::test]
async fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        run(&format!("completions {shell}"))
            .await
            .exits(0)
            .says("keep-going");
    }
}
