//! An axum service that responses each client five times a minute.

use std::net::SocketAddr;

use axum::{Router, routing::get};
use quotagate_tower::QuotagateLayer;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let limits = QuotagateLayer::from_policy("[budget.api]\nlimit = 5\nwindow = \"1m\"")?;
    let app = Router::new().route("/", get(async || "Hello\n")).layer(limits);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
