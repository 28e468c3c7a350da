//! One server or a cluster, behind the same calls. No call that may have run is ever repeated.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, RedisResult, Value,
};

const SLOTS: u16 = 16384;

/// A Lua script, which is sent whole only to a server that does not know it.
pub(super) struct Script {
    text: String,
    hash: String,
}

impl Script {
    pub(super) fn new(text: &str) -> Self {
        Self { hash: redis::Script::new(text).get_hash().to_owned(), text: text.to_owned() }
    }
}

#[derive(Clone)]
pub(crate) enum Connection {
    Server(MultiplexedConnection, ConnectionAddr),
    Cluster(ClusterConnection),
}

impl Connection {
    pub(super) async fn to_server(server: ConnectionInfo, patience: Duration) -> RedisResult<Self> {
        let address = server.addr().clone();
        let client = Client::open(server.set_tcp_settings(TcpSettings::default().set_nodelay(true)))?;
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(patience));
        Ok(Self::Server(client.get_multiplexed_async_connection_with_config(&config).await?, address))
    }

    pub(super) async fn to_cluster(seeds: Vec<ConnectionInfo>, patience: Duration) -> RedisResult<Self> {
        // The client's retries would also follow a lost connection, and so could charge twice.
        let client = ClusterClient::builder(seeds).retries(0).response_timeout(patience);
        let client = client.tcp_settings(TcpSettings::default().set_nodelay(true)).build()?;
        Ok(Self::Cluster(client.get_async_connection().await?))
    }

    /// Sends a command to the server that holds `key`.
    pub(super) async fn send<T: FromRedisValue>(&self, key: &str, command: &Cmd) -> RedisResult<T> {
        let mut cluster = match self {
            Self::Server(server, _) => return command.query_async(&mut server.clone()).await,
            Self::Cluster(cluster) => cluster.clone(),
        };
        let owner = SingleNodeRoutingInfo::SpecificNode(Route::with_key(key, SlotAddr::Master));
        let answer = cluster.route_command(command.clone(), RoutingInfo::SingleNode(owner)).await;
        let mut answer = answer.and_then(Value::extract_error);
        // A slot that moves sends the command on without having run it.
        for _ in 0..2 {
            let Some((address, _)) = answer.as_ref().err().and_then(|error| error.redirect_node()) else {
                break;
            };
            let Some((host, Ok(port))) = address.rsplit_once(':').map(|(host, port)| (host, port.parse()))
            else {
                break;
            };
            let (target, mut commands) =
                (SingleNodeRoutingInfo::ByAddress { host: host.to_owned(), port }, redis::pipe());
            commands.cmd("ASKING").add_command(command.clone());
            let answers = cluster.route_pipeline(commands, 1, 1, target).await;
            answer = answers.and_then(|mut answers| answers.pop().unwrap_or(Value::Nil).extract_error());
        }
        Ok(T::from_redis_value(answer?)?)
    }

    /// Runs a script. In a cluster, all of `keys` must be in one slot.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[String],
        arguments: &[&[u8]],
    ) -> RedisResult<T> {
        let command = |name, source: &str| {
            let mut command = redis::cmd(name);
            command.arg(source).arg(keys.len()).arg(keys).arg(arguments);
            command
        };
        let key = keys.first().map_or("", String::as_str);
        match self.send(key, &command("EVALSHA", &script.hash)).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                self.send(key, &command("EVAL", &script.text)).await
            }
            answer => answer,
        }
    }

    /// One key on each primary, starting with `stem`.
    pub(super) async fn key_on_each_primary(&self, stem: &str) -> RedisResult<Vec<String>> {
        if let Self::Server(..) = self {
            return Ok(vec![stem.to_owned()]);
        }
        let (mut primaries, mut keys) = (Vec::new(), Vec::new());
        for range in self.send::<Vec<Vec<Value>>>(stem, redis::cmd("CLUSTER").arg("SLOTS")).await? {
            if let [Value::Int(first), Value::Int(last), primary, ..] = &range[..]
                && !primaries.contains(primary)
            {
                let mut names = (0..1 << 20).map(|number| format!("{stem}/{number}"));
                keys.extend(names.find(|name| (*first..=*last).contains(&slot(name).into())));
                primaries.push(primary.clone());
            }
        }
        Ok(keys)
    }
}

/// Our keys hold no braces, so all of a key is hashed.
fn slot(key: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS
}
