//! Asking sentinels where the primary is.

use std::collections::HashMap;

use futures_util::future::join_all;
use redis::{ConnectionInfo, RedisConnectionInfo, RedisResult};

use super::connection::{Informant, beside};
use super::hints::explain;
use super::map::{Guide, Map};

pub(super) struct Sentinels {
    sentinels: Vec<Informant>,
    group: String,
    /// For the primary.
    sign_in: RedisConnectionInfo,
}

impl Sentinels {
    pub(super) fn new(servers: &[ConnectionInfo], group: &str, sign_in: &RedisConnectionInfo) -> Self {
        let sentinels = servers.iter().cloned().map(Informant::new).collect();
        Self { sentinels, group: group.to_owned(), sign_in: sign_in.clone() }
    }
}

impl Guide for Sentinels {
    /// Believes the sentinel that has seen the latest failover.
    async fn ask(&mut self, _: &Map) -> Result<Map, String> {
        let answers = join_all(self.sentinels.iter_mut().map(|sentinel| ask(sentinel, &self.group))).await;
        let latest = answers.into_iter().max_by_key(|answer| answer.as_ref().ok().map(|(epoch, _)| *epoch));
        match latest.ok_or("no sentinel is named")? {
            Ok((_, primary)) => Ok(Map::of_one(Ok(primary.set_redis_settings(self.sign_in.clone())))),
            Err(error) => Err(format!("no sentinel names the primary: {}", explain(&error))),
        }
    }
}

async fn ask(sentinel: &mut Informant, group: &str) -> RedisResult<(u64, ConnectionInfo)> {
    let mut questions = redis::pipe();
    questions.cmd("SENTINEL").arg("MASTER").arg(group);
    questions.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(group);
    let (state, (host, port)): (HashMap<String, String>, (String, u16)) = sentinel.ask(&questions).await?;
    let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok());
    Ok((epoch.unwrap_or(0), beside(&sentinel.server, &host, port)))
}
