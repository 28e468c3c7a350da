//! `quotagate idempotency`

use http::Method;
use serde_json::json;

use super::client::Client;
use super::print;

#[derive(clap::Subcommand)]
pub(super) enum Idempotency {
    /// Free a key whose outcome is unknown, so that the next request with it is carried out
    Free {
        /// Whose key it is
        #[arg(long)]
        user: String,
        /// As it was sent in Idempotency-Key
        key: String,
    },
}

impl Idempotency {
    pub(super) async fn run(self, admin: &Client, json: bool) -> anyhow::Result<()> {
        let Self::Free { user, key } = self;
        let stuck = json!({ "user": user, "key": key });
        admin.call(Method::POST, &["idempotency", "free"])?.body(&stuck).send().await?;
        print(&if json { format!("{stuck}\n") } else { "The key is free.\n".to_owned() })
    }
}
