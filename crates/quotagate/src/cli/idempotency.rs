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
        #[arg(long, required_unless_present = "record", requires = "key")]
        user: Option<String>,
        /// As it was sent in Idempotency-Key
        key: Option<String>,
        /// In place of both, as for an anonymous caller: the `record` in the 409's body
        #[arg(long, conflicts_with_all = ["user", "key"])]
        record: Option<String>,
    },
}

impl Idempotency {
    pub(super) async fn run(self, admin: &Client, json: bool) -> anyhow::Result<()> {
        let Self::Free { user, key, record } = self;
        let stuck = match record {
            Some(record) => json!({ "record": record }),
            None => json!({ "user": user, "key": key }),
        };
        admin.call(Method::POST, &["idempotency", "free"])?.body(&stuck).send().await?;
        print(&if json { format!("{stuck}\n") } else { "The key is free.\n".to_owned() })
    }
}
