//! Asking sentinels where the primary is.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{Client, ConnectionAddr, ConnectionInfo, RedisConnectionInfo, RedisResult};
use tokio::sync::watch;

const ASK_EVERY: Duration = Duration::from_millis(500);

/// The primary, or why it is not known.
pub(super) type Primary = Result<ConnectionInfo, String>;

/// Follows the primary for as long as someone listens. After a planned failover the old one still takes
/// writes for a while, so waiting for an error would split the counts.
pub(super) async fn follow(
    servers: &[ConnectionInfo],
    group: &str,
    sign_in: &RedisConnectionInfo,
) -> watch::Receiver<Primary> {
    let sentinel = |server: &ConnectionInfo| Sentinel { server: server.clone(), connection: None };
    let mut sentinels: Vec<_> = servers.iter().map(sentinel).collect();
    let (group, sign_in) = (group.to_owned(), sign_in.clone());
    let (publish, primary) = watch::channel(ask_all(&mut sentinels, &group, &sign_in).await);
    tokio::spawn(async move {
        while !publish.is_closed() {
            tokio::time::sleep(ASK_EVERY).await;
            // While no sentinel answers, the last primary is the best guess.
            let found = ask_all(&mut sentinels, &group, &sign_in).await;
            if found.is_ok() || publish.borrow().is_err() {
                let _ = publish.send(found);
            }
        }
    });
    primary
}

/// Believes the sentinel that has seen the latest failover.
async fn ask_all(sentinels: &mut [Sentinel], group: &str, sign_in: &RedisConnectionInfo) -> Primary {
    let answers = join_all(sentinels.iter_mut().map(|sentinel| sentinel.ask(group))).await;
    let latest = answers.into_iter().max_by_key(|answer| answer.as_ref().ok().map(|(epoch, _)| *epoch));
    match latest.ok_or("no sentinel is named")? {
        Ok((_, primary)) => Ok(primary.set_redis_settings(sign_in.clone())),
        Err(error) => Err(format!("no sentinel names the primary: {error}")),
    }
}

struct Sentinel {
    server: ConnectionInfo,
    connection: Option<MultiplexedConnection>,
}

impl Sentinel {
    /// The client's own timeouts apply: a second to connect, half a second to answer.
    async fn ask(&mut self, group: &str) -> RedisResult<(u64, ConnectionInfo)> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Client::open(self.server.clone())?.get_multiplexed_async_connection().await?,
        };
        let mut questions = redis::pipe();
        questions.cmd("SENTINEL").arg("MASTER").arg(group);
        questions.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(group);
        let (state, (host, port)): (HashMap<String, String>, (String, u16)) =
            questions.query_async(&mut connection).await?;
        self.connection = Some(connection);
        let address = match self.server.addr() {
            ConnectionAddr::Tcp(..) => ConnectionAddr::Tcp(host, port),
            _ => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        };
        let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok());
        Ok((epoch.unwrap_or(0), self.server.clone().set_addr(address)))
    }
}
