//! The way to one primary, and on to the nodes that its slots are moving to.

use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionInfo, FromRedisValue, RedisError, RedisResult};
use tokio::sync::Mutex;

use super::connection::{Connection, Script, beside};
use crate::stores::store::{Fault, Responses};

/// A slot may have moved, and be moving again.
const MOST_REDIRECTS: usize = 3;
const REDIRECTS_SHARE_FOR: Duration = Duration::from_secs(5);

pub(crate) struct Primary {
    pub(super) part: usize,
    pub(super) connection: Arc<Connection>,
    /// `None` outside a cluster, where a redirect means that the URL is wrong.
    others: Option<Mutex<Vec<Arc<Connection>>>>,
    patience: Duration,
}

impl Primary {
    pub(super) async fn open(
        part: usize,
        server: ConnectionInfo,
        is_in_cluster: bool,
        patience: Duration,
        responses: Responses,
    ) -> Result<Self, Fault> {
        let connection = Arc::new(Connection::open(server, false, patience, responses).await?);
        Ok(Self { part, connection, others: is_in_cluster.then(Mutex::default), patience })
    }

    /// Makes a call of the server that holds its key. One that sends a call on has not run it.
    pub(super) async fn call<T, F: Future<Output = RedisResult<T>>>(
        &self,
        call: impl Fn(Arc<Connection>) -> F,
    ) -> RedisResult<T> {
        let mut answer = call(Arc::clone(&self.connection)).await;
        for _ in 0..MOST_REDIRECTS {
            let Err(error) = &answer else { break };
            let Some(other) = self.redirected(error).await else { break };
            answer = call(other).await;
        }
        answer
    }

    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[String],
        arguments: &[&[u8]],
    ) -> RedisResult<T> {
        self.call(|server| async move { server.run(script, keys, arguments).await }).await
    }

    async fn redirected(&self, error: &RedisError) -> Option<Arc<Connection>> {
        let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
        let server = beside(&self.connection.server, host, port.parse().ok()?);
        let mut others = self.others.as_ref()?.lock().await;
        // An old one may have been closed, and a call that fails on it could not be repeated.
        others.retain(|other| other.opened.elapsed() < REDIRECTS_SHARE_FOR);
        if let Some(other) = others.iter().find(|other| other.server.addr() == server.addr()) {
            return Some(Arc::clone(other));
        }
        let responses = self.connection.responses.clone();
        let other = Arc::new(Connection::open(server, true, self.patience, responses).await.ok()?);
        others.push(Arc::clone(&other));
        Some(other)
    }
}
