//! The test broker itself: it is shared, configurable, and always cleaned up.
#![cfg(unix)]

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use dlx_retry::testing::Broker;
use lapin::{Connection, ConnectionProperties};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

/// Other tests run this as a process of its own, to kill it or to change its environment.
/// It reports a broker, and holds on to it until its input closes.
#[tokio::test]
#[ignore = "a subprocess of the other tests"]
async fn subprocess() {
    let broker = match std::env::var("BROKER_KIND").as_deref() {
        Ok("private") => Broker::start().await,
        Ok("shared") => Broker::shared().await,
        _ => return,
    };
    match &broker {
        Ok(broker) => println!("\nreport: {}", broker.port()),
        Err(error) => println!("\nreport: {}", error.to_string().replace('\n', " ")),
    }
    tokio::io::stdin()
        .read_to_end(&mut Vec::new())
        .await
        .unwrap();
}

/// A real version could be found under `target/`, where an earlier run has installed it.
const NO_SUCH_VERSION: &str = "1.2.3";

const SUBPROCESS: [&str; 4] = ["subprocess", "--exact", "--ignored", "--nocapture"];

fn subprocess_with(kind: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(SUBPROCESS).env("BROKER_KIND", kind);
    command
}

async fn report(command: &mut Command) -> (Child, String) {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    loop {
        let line = lines.next_line().await.unwrap().expect("a report");
        if let Some(report) = line.strip_prefix("report: ") {
            return (child, report.to_owned());
        }
    }
}

async fn listens(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).await.is_ok()
}

/// Waits until the broker on `port` and all that it kept in `temp` are gone.
async fn assert_removed(port: u16, temp: &Path) {
    let removed = async {
        while listens(port).await || temp.read_dir().unwrap().next().is_some() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), removed)
        .await
        .expect("the broker is removed");
}

#[tokio::test]
async fn the_shared_broker_speaks_amqp_and_http() {
    let broker = Broker::shared().await.unwrap();
    let connection = Connection::connect(broker.url(), ConnectionProperties::default());
    connection.await.unwrap().create_channel().await.unwrap();

    let address = broker.management_url().trim_start_matches("http://");
    let mut socket = TcpStream::connect(address).await.unwrap();
    let request = "GET /api/overview HTTP/1.0\r\nAuthorization: Basic Z3Vlc3Q6Z3Vlc3Q=\r\n\r\n";
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    let version = format!(r#""rabbitmq_version":"{}""#, broker.version());
    assert!(response.contains(&version), "{response}");
}

#[tokio::test]
async fn every_caller_in_a_run_gets_the_same_broker() {
    let mut command = subprocess_with("shared");
    let (first, second, (_child, other_process)) =
        tokio::join!(Broker::shared(), Broker::shared(), report(&mut command));
    let port = first.unwrap().port();
    assert_eq!(second.unwrap().port(), port);
    assert_eq!(other_process, port.to_string());
}

#[tokio::test]
async fn the_shared_broker_outlives_its_starter_and_goes_when_the_run_is_killed() {
    // A shell by the name of cargo stands for the run. It reports once its test has exited.
    let (bin, temp) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let cargo = bin.path().join("cargo");
    std::os::unix::fs::symlink("/bin/sh", &cargo).unwrap();
    let mut command = Command::new(cargo);
    command
        .args([
            "-c",
            r#"said=$("$0" "$@" </dev/null); echo "$said"; read -r _"#,
        ])
        .arg(std::env::current_exe().unwrap())
        .args(SUBPROCESS)
        .env("BROKER_KIND", "shared")
        .env("TMPDIR", temp.path())
        .env_remove("DLX_RETRY_TEST_URL");
    let (mut run, said) = report(&mut command).await;
    let port = said.parse().expect(&said);
    assert!(listens(port).await);

    run.kill().await.unwrap();
    assert_removed(port, temp.path()).await;
}

#[tokio::test]
async fn a_private_broker_goes_when_its_process_is_killed() {
    let temp = TempDir::new().unwrap();
    let (mut child, said) = report(subprocess_with("private").env("TMPDIR", temp.path())).await;
    let port = said.parse().expect(&said);
    assert!(listens(port).await);

    child.kill().await.unwrap();
    assert_removed(port, temp.path()).await;
}

#[tokio::test]
async fn a_private_broker_takes_settings_and_goes_when_dropped() {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let broker = Broker::builder()
        .file("cert.pem", identity.cert.pem())
        .file("key.pem", identity.signing_key.serialize_pem())
        .config("ssl_options.certfile = {cert.pem}\n ssl_options.keyfile = {key.pem}")
        .config("collect_statistics_interval = 1234")
        .tls_listener()
        .start()
        .await
        .unwrap();
    let settings = "Get = fun(Key) -> element(2, application:get_env(rabbit, Key)) end,
        {Get(collect_statistics_interval),
         Get(channel_tick_interval),
         Get(dead_letter_worker_publisher_confirm_timeout)}.";
    let found = broker.ctl(&["eval", settings]).await.unwrap();
    assert_eq!(found.trim(), "{1234,500,5000}");
    assert!(listens(broker.tls_port().unwrap()).await);

    let error = broker.ctl(&["delete_vhost", "absent"]).await.unwrap_err();
    assert!(error.to_string().contains("absent"), "{error}");

    let port = broker.port();
    drop(broker);
    assert_removed(port, TempDir::new().unwrap().path()).await;
}

#[tokio::test]
async fn a_mistake_in_the_configuration_is_named() {
    let error = Broker::builder()
        .config("no_such_setting = 1")
        .start()
        .await
        .unwrap_err();
    assert!(error.to_string().contains("no_such_setting"), "{error}");
}

#[tokio::test]
async fn a_running_broker_is_used_if_it_is_the_version_asked_for() {
    let broker = Broker::shared().await.unwrap();
    let mut command = subprocess_with("shared");
    // With no programs to be found, it cannot start one of its own.
    command
        .env("PATH", "/nonexistent")
        .env("DLX_RETRY_TEST_URL", broker.url());
    assert_eq!(report(&mut command).await.1, broker.port().to_string());

    let (_, said) = report(command.env("DLX_RETRY_TEST_VERSION", "1.2.3")).await;
    assert!(said.contains("asks for 1.2.3"), "{said}");
}

/// What a process reports if the only program that it finds is a `docker` with this script.
async fn report_with_docker(script: &str, version: &str, image: &str) -> String {
    let bin = TempDir::new().unwrap();
    // Written by another process: a file that this one has open for writing may not be run.
    let install = r#"printf '#!/bin/sh\n%s' "$0" >docker && chmod +x docker"#;
    let mut write = Command::new("/bin/sh");
    write.args(["-c", install, script]).current_dir(&bin);
    assert!(write.status().await.unwrap().success());

    let mut command = subprocess_with("private");
    command
        .env("PATH", bin.path())
        // Any other client would look here, and find no engine.
        .env(
            "DOCKER_HOST",
            format!("unix://{}/none", bin.path().display()),
        )
        .env("DLX_RETRY_TEST_VERSION", version)
        .env("DLX_RETRY_TEST_IMAGE", image);
    let (child, said) = report(&mut command).await;
    child.wait_with_output().await.unwrap();
    said
}

/// The engine has no images, and can pull none.
async fn report_without_brokers(image: &str) -> String {
    let script = "[ $1 = version ] || { echo no network; exit 1; }";
    report_with_docker(script, NO_SUCH_VERSION, image).await
}

/// The context leads to `endpoint`, where every container turns out to be the shared broker.
async fn report_with_context(endpoint: &str, version: &str, broker: &Broker) -> String {
    let script = format!(
        "case $1 in
            context) echo {endpoint} ;;
            port) echo 127.0.0.1:{port} ;;
            container) echo true ;;
        esac",
        port = broker.port()
    );
    report_with_docker(&script, version, "").await
}

#[tokio::test]
async fn an_engine_that_only_the_docker_command_can_find_runs_the_broker() {
    let broker = Broker::shared().await.unwrap();
    for endpoint in [
        "unix:///home/me/.colima/default/docker.sock",
        "tcp://localhost:2375",
        "ssh://me@127.0.0.1",
    ] {
        let said = report_with_context(endpoint, broker.version(), &broker).await;
        assert_eq!(said, broker.port().to_string(), "{endpoint}");
    }
}

#[tokio::test]
async fn an_engine_on_another_machine_is_passed_over() {
    let broker = Broker::shared().await.unwrap();
    for endpoint in ["tcp://192.0.2.1:2376", "ssh://me@192.0.2.1"] {
        let said = report_with_context(endpoint, NO_SUCH_VERSION, &broker).await;
        for words in ["192.0.2.1", "another machine", "rabbitmq-server on PATH"] {
            assert!(said.contains(words), "{said}");
        }
    }
}

#[tokio::test]
async fn with_no_broker_to_be_had_the_error_names_the_choices() {
    let said = report_without_brokers("").await;
    for choice in [
        "no network",
        "rabbitmq-server on PATH",
        "micromamba",
        "DLX_RETRY_TEST_URL",
    ] {
        assert!(said.contains(choice), "{said}");
    }
}

#[tokio::test]
async fn a_named_image_has_no_fallback() {
    let said = report_without_brokers("mine:1").await;
    assert!(said.starts_with("cannot pull mine:1"), "{said}");
}
