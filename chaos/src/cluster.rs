//! Three native nodes on loopback, with every link between them under our control.
//!
//! A node looks its peers up in an epmd of its own. We register the peers there under the ports of
//! proxies, so a partition needs neither root nor a firewall.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use dlx_retry::testing::{Broker, Node};
use dlx_retry_tests::proxy::Proxy;
use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::wait;

/// The size of the cluster.
pub const NODES: usize = 3;
/// How long a silent link lasts before the nodes give it up, under [`Timers::Short`].
const NET_TICK: Duration = Duration::from_secs(8);

/// How quickly the broker notices faults and recovers from them.
#[derive(Clone, Copy)]
pub enum Timers {
    /// RabbitMQ's own, which take minutes.
    Stock,
    /// Seconds.
    Short,
}

/// Removed on drop.
pub struct Cluster {
    nodes: Vec<Node>,
    links: Vec<Link>,
    version: String,
}

/// Carries the connections that one node opens to another.
struct Link {
    ends: [usize; 2],
    proxy: Proxy,
    /// epmd keeps a name for as long as this stays open.
    _registration: TcpStream,
}

fn node_name(index: usize) -> String {
    format!("{}@localhost", short_name(index))
}

fn short_name(index: usize) -> String {
    format!("node{index}")
}

impl Cluster {
    /// Starts the nodes and waits until they are one cluster.
    pub async fn start(timers: Timers) -> Result<Self> {
        let cookie = format!("{:X}", fastrand::u128(..));
        let mut nodes = Vec::new();
        for index in 0..NODES {
            let mut builder =
                Broker::builder().config("cluster_partition_handling = pause_minority");
            builder = match timers {
                Timers::Stock => builder.stock_timers(),
                Timers::Short => builder.config(format!("net_ticktime = {}", NET_TICK.as_secs())),
            };
            if index > 0 {
                builder = builder
                    .config("cluster_formation.peer_discovery_backend = classic_config")
                    .config(format!(
                        "cluster_formation.classic_config.nodes.1 = {}",
                        node_name(0)
                    ));
            }
            nodes.push(Node::new(&short_name(index), &cookie, &builder).await?);
        }

        let mut links = Vec::new();
        for from in 0..NODES {
            for to in (0..NODES).filter(|&to| to != from) {
                let proxy = Proxy::to(nodes[to].distribution_port()).await;
                let _registration =
                    register(nodes[from].epmd_port(), &short_name(to), proxy.port()).await?;
                links.push(Link {
                    ends: [from, to],
                    proxy,
                    _registration,
                });
            }
        }

        // One by one, because nodes that join at the same moment can get in each other's way.
        let mut version = String::new();
        for node in &mut nodes {
            version = node.boot().await?;
        }
        let cluster = Self {
            nodes,
            links,
            version,
        };
        cluster.await_peers(0).await?;
        Ok(cluster)
    }

    /// The RabbitMQ version.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Each node's AMQP port.
    pub fn ports(&self) -> Vec<u16> {
        self.nodes.iter().map(Node::port).collect()
    }

    /// One of the nodes.
    pub fn node(&mut self, index: usize) -> &mut Node {
        &mut self.nodes[index]
    }

    /// Kills every node at once with SIGKILL, and boots them again.
    pub async fn restart(&mut self) -> Result<()> {
        try_join_all(self.nodes.iter_mut().map(Node::kill)).await?;
        try_join_all(self.nodes.iter_mut().map(Node::boot)).await?;
        Ok(())
    }

    /// Silences a node's links until `hold` after it has given its peers up. Clients still reach it.
    pub async fn partition(&self, index: usize, hold: Duration) -> Result<()> {
        let links = || self.links.iter().filter(|link| link.ends.contains(&index));
        for link in links() {
            link.proxy.refuse(true);
            link.proxy.stall();
        }
        // Asking is costly, and it cannot have noticed sooner.
        tokio::time::sleep(NET_TICK).await;
        let alone = || async { Ok(self.eval(index, "nodes().").await? == "[]") };
        wait::until("the node is cut off", alone).await?;
        tokio::time::sleep(hold).await;
        for link in links() {
            link.proxy.resume();
            link.proxy.refuse(false);
        }
        self.await_peers(index).await
    }

    /// Evaluates an Erlang expression on a node.
    pub async fn eval(&self, index: usize, expression: &str) -> Result<String> {
        let printed = self.nodes[index].ctl(&["eval", expression]).await?;
        Ok(printed.trim().to_owned())
    }

    /// Each queue's name, and the index of its leader's node.
    ///
    /// `list_queues` would hang: it has every node call the tool back, and only one can find it.
    pub async fn queues(&self) -> Result<BTreeMap<String, usize>> {
        let query = r#"[io:format("~s ~s~n", [element(4, amqqueue:get_name(Q)), element(2, amqqueue:get_pid(Q))])
            || Q <- rabbit_amqqueue:list()], ok."#;
        let printed = self.eval(0, query).await?;
        let queue = |line: &str| {
            let (name, node) = line.split_once(' ')?;
            Some((
                name.to_owned(),
                (0..NODES).find(|&index| node_name(index) == node)?,
            ))
        };
        let queues: BTreeMap<_, _> = printed.lines().filter_map(queue).collect();
        ensure!(
            queues.len() + 1 == printed.lines().count(),
            "cannot read the queues in: {printed}"
        );
        Ok(queues)
    }

    async fn await_peers(&self, index: usize) -> Result<()> {
        let joined = || async {
            let state = self
                .eval(index, "{rabbit:is_running(), length(nodes())}.")
                .await?;
            Ok(state == format!("{{true,{}}}", NODES - 1))
        };
        wait::until("the node sees its peers", joined).await
    }

    /// Copies each node's log into `dir`.
    pub fn save_logs(&self, dir: &Path) -> Result<()> {
        for (index, node) in self.nodes.iter().enumerate() {
            std::fs::write(dir.join(format!("node{index}.log")), node.log())?;
        }
        Ok(())
    }
}

/// Tells an epmd that the node `name` listens on `port`, with the request `ALIVE2_REQ`.
async fn register(epmd: u16, name: &str, port: u16) -> Result<TcpStream> {
    let mut request = vec![b'x'];
    request.extend(port.to_be_bytes());
    // A visible node, on TCP over IPv4, with protocol versions 6 down to 5.
    request.extend([b'M', 0, 0, 6, 0, 5]);
    request.extend(u16::try_from(name.len())?.to_be_bytes());
    request.extend(name.bytes());
    request.extend([0, 0]);

    let mut socket = TcpStream::connect(("127.0.0.1", epmd)).await?;
    socket.write_u16(request.len().try_into()?).await?;
    socket.write_all(&request).await?;
    let [_, result] = socket.read_u16().await?.to_be_bytes();
    ensure!(result == 0, "epmd refused to register {name}");
    Ok(socket)
}
