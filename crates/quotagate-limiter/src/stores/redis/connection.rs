//! A connection to one server. No call that may have run is ever repeated.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use quotagate_core::{Micros, SECOND};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, Pipeline, RedisResult,
};
use tokio::time::Instant;

use super::hints::explain_connecting;
use crate::clock::micros;
use crate::stores::store::{Fault, Responses};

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

pub(super) struct Connection {
    pub(super) server: ConnectionInfo,
    socket: MultiplexedConnection,
    /// Whether it takes calls that a cluster's node has sent on, for a slot that is moving.
    is_asking: bool,
    pub(super) opened: Instant,
    /// The server's clock at `opened`, or a little earlier: a reading is old when it arrives.
    clock_at_opening: AtomicI64,
    pub(super) responses: Responses,
}

impl Connection {
    pub(super) async fn open(
        server: ConnectionInfo,
        is_asking: bool,
        patience: Duration,
        responses: Responses,
    ) -> Result<Self, Fault> {
        // Connecting gives up before its caller does, so that the error can say more than "too slow".
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(patience * 9 / 10))
            .set_response_timeout(Some(patience));
        let connect = async {
            let client =
                Client::open(server.clone().set_tcp_settings(TcpSettings::default().set_nodelay(true)))?;
            let mut socket = client.get_multiplexed_async_connection_with_config(&config).await?;
            responses.add();
            Ok((redis::cmd("TIME").query_async(&mut socket).await, socket))
        };
        let (time, socket) = connect.await.map_err(|error| explain_connecting(&error, server.addr()))?;
        let (seconds, fraction): (Micros, Micros) =
            time.map_err(|error| explain_connecting(&error, server.addr()))?;
        responses.add();
        let clock_at_opening = (seconds * SECOND + fraction).into();
        Ok(Self { server, socket, is_asking, opened: Instant::now(), clock_at_opening, responses })
    }

    /// The server's time, as far as it is known. Each of a cluster's nodes has its own.
    pub(super) fn clock(&self) -> Micros {
        self.clock_at_opening.load(Relaxed) + micros(self.opened.elapsed())
    }

    pub(super) fn note_clock(&self, clock: Micros) {
        self.clock_at_opening.store(clock - micros(self.opened.elapsed()), Relaxed);
    }

    pub(super) async fn send<T: FromRedisValue>(&self, command: Cmd) -> RedisResult<T> {
        let response = self.query(command).await;
        self.responses.add();
        response
    }

    async fn query<T: FromRedisValue>(&self, command: Cmd) -> RedisResult<T> {
        let mut socket = self.socket.clone();
        if !self.is_asking {
            return command.query_async(&mut socket).await;
        }
        // `ASKING` holds for one command. A pipeline's own error would hide that command's code.
        let mut commands = redis::pipe();
        commands.ignore_errors().cmd("ASKING").ignore().add_command(command);
        commands.query_async::<(RedisResult<T>,)>(&mut socket).await?.0
    }

    /// Runs a script. In a cluster, all of `keys` must be in one slot.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[String],
        arguments: &[&[u8]],
    ) -> RedisResult<T> {
        let command = |name: &str, source: &str| {
            let bytes = keys.iter().map(String::len).chain(arguments.iter().map(|argument| argument.len()));
            let mut command = Cmd::with_capacity(3 + keys.len() + arguments.len(), 64 + bytes.sum::<usize>());
            command.arg(name).arg(source).arg(keys.len()).arg(keys).arg(arguments);
            command
        };
        match self.send(command("EVALSHA", &script.hash)).await {
            Err(error) if error.code() == Some("NOSCRIPT") => self.send(command("EVAL", &script.text)).await,
            answer => answer,
        }
    }
}

/// A server that is asked where the primaries are.
pub(super) struct Informant {
    pub(super) server: ConnectionInfo,
    socket: Option<MultiplexedConnection>,
}

impl Informant {
    pub(super) fn new(server: ConnectionInfo) -> Self {
        Self { server, socket: None }
    }

    /// The client's own timeouts apply: a second to connect, half a second to answer.
    pub(super) async fn ask<T: FromRedisValue>(&mut self, questions: &Pipeline) -> RedisResult<T> {
        let mut socket = match self.socket.take() {
            Some(socket) => socket,
            None => Client::open(self.server.clone())?.get_multiplexed_async_connection().await?,
        };
        let answers = questions.query_async(&mut socket).await?;
        self.socket = Some(socket);
        Ok(answers)
    }
}

/// A server that `known` has named, and that is reached in the same way. No host means its own.
pub(super) fn beside(known: &ConnectionInfo, named: &str, named_port: u16) -> ConnectionInfo {
    let mut address = known.addr().clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
        *port = named_port;
        if !named.is_empty() {
            named.clone_into(host);
        }
    }
    known.clone().set_addr(address)
}
