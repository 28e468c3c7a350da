//! The least that a proxied or refused request costs on hyper: no limits, no log and no header rules.

use std::net::SocketAddr;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, client, server};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

pub(crate) fn serve(address: SocketAddr, upstream: SocketAddr) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().event_interval(1024).enable_io().build()?;
    runtime.block_on(async {
        let listener = TcpListener::bind(address).await?;
        loop {
            tokio::spawn(relay(listener.accept().await?.0, upstream));
        }
    })
}

/// Gives each client an upstream connection of its own, which spares even the pool.
async fn relay(client: TcpStream, upstream: SocketAddr) -> Result<()> {
    let upstream = TcpStream::connect(upstream).await?;
    [&client, &upstream].into_iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let (sender, connection) =
        client::conn::http1::Builder::new().writev(false).handshake(TokioIo::new(upstream)).await?;
    tokio::spawn(connection);
    let sender = Mutex::new(sender);
    let answer = service_fn(|request: Request<Incoming>| async {
        if request.uri().path() == "/deny" {
            let mut refusal =
                Response::new(Either::Left(Full::new(Bytes::from_static(b"Too many requests."))));
            *refusal.status_mut() = StatusCode::TOO_MANY_REQUESTS;
            return Ok(refusal);
        }
        let mut sender = sender.lock().await;
        sender.ready().await?;
        Ok::<_, hyper::Error>(sender.send_request(request).await?.map(Either::Right))
    });
    Ok(server::conn::http1::Builder::new()
        .writev(false)
        .serve_connection(TokioIo::new(client), answer)
        .await?)
}
