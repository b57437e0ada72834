//! One run, from an empty cluster to the verdict.

use std::path::Path;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::client::Client;
use crate::cluster::{Cluster, NODES, Timers};
use crate::faults::Injector;
use crate::fleet::Fleet;
use crate::ledger::SharedLedger;
use crate::publisher::Publisher;
use crate::{Options, QUEUE, RetryPath, Shape, plan, settle, wait};

/// Prints the report, and returns whether the run passed.
pub(crate) async fn run(options: &Options) -> Result<bool> {
    let Options {
        seed,
        messages,
        faults,
        path,
        ..
    } = *options;
    let began = Instant::now();
    let mut temporary = tempfile::Builder::new()
        .prefix("dlx-retry-chaos-")
        .tempdir()?;
    let logs = options
        .logs
        .clone()
        .unwrap_or_else(|| temporary.path().to_owned());
    std::fs::create_dir_all(&logs)?;

    // A short timer that fires on a busy machine would be a fault of its own.
    let mut cluster = Cluster::start(if faults == 0 {
        Timers::Stock
    } else {
        Timers::Short
    })
    .await?;
    println!(
        "seed {seed}, {messages} messages, {faults} faults, {path:?} path, {NODES} nodes of RabbitMQ {}",
        cluster.version()
    );
    let ledger = SharedLedger::new(options.shape);
    let result = exercise(options, &mut cluster, &ledger, &logs).await;
    cluster.save_logs(&logs)?;

    let report = result.map(|()| ledger.lock().report(path, faults));
    if !report.as_ref().is_ok_and(|report| report.passed()) {
        temporary.disable_cleanup(options.logs.is_none());
        println!("the logs are in {}", logs.display());
    }
    let report = report?;
    println!("{report} in {} s", began.elapsed().as_secs());
    Ok(report.passed())
}

async fn exercise(
    options: &Options,
    cluster: &mut Cluster,
    ledger: &SharedLedger,
    logs: &Path,
) -> Result<()> {
    let ports = cluster.ports();
    if options.path == RetryPath::Move {
        Client::connect(ports[0])
            .await?
            .declare_plain_quorum(QUEUE)
            .await?;
    }
    let fleet = Fleet::start(&ports, options.path, options.shape, ledger, logs).await;
    all_consuming(ports[0], options.shape).await?;

    let mut rng = fastrand::Rng::with_seed(options.seed);
    let plan = plan::draw(options.faults, &mut rng);
    let urls = Vec::from_iter(ports.iter().map(|port| format!("amqp://127.0.0.1:{port}")));
    let publisher = Publisher {
        for_delays: dlx_retry::Publisher::connect(urls).await?,
        ports: ports.clone(),
        ledger: ledger.clone(),
        rng,
        // An abort interrupts the handlers beside it, so it is a fault too.
        aborts: options.faults > 0,
    };
    let (release, released) = watch::channel(0);
    let injector = Injector::new(cluster, &fleet, ledger);
    tokio::try_join!(
        publisher.run(options.messages, released),
        injector.run(&plan, options.messages, &release)
    )?;

    println!("all is mended; waiting for the workers to finish");
    settle::await_outcomes(ports[0], ledger).await?;
    // Otherwise one worker that has gone idle would hide behind the other two.
    if let Err(error) = all_consuming(ports[0], options.shape).await {
        ledger.lock().complain(error.to_string());
    }
    println!("workers were restarted {} times", fleet.retire().await?);
    settle::sweep(cluster, ledger).await
}

async fn all_consuming(port: u16, shape: Shape) -> Result<()> {
    // With order, the others stand by.
    let wanted = if shape.keys.is_some() { 1 } else { NODES };
    let check =
        || async { Ok(Client::connect(port).await?.consumers(QUEUE).await? as usize >= wanted) };
    wait::until("every worker is consuming", check).await
}
