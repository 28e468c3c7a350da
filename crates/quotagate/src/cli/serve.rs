//! `quotagate serve`

use std::path::PathBuf;

use quotagate_core::Rate;

use crate::gateway::{Deployment, Gateway};
use crate::policy_files::PolicyFiles;
use crate::proxy::{Upstream, UpstreamUrl};

#[derive(clap::Args)]
pub(super) struct Serve {
    /// The policy file; without one, only the default budget applies
    #[arg(env = "QUOTAGATE_POLICY")]
    policy: Option<PathBuf>,
    /// The API to protect, such as http://127.0.0.1:3000
    #[arg(long, env = "QUOTAGATE_UPSTREAM", value_name = "URL", hide_env_values = true)]
    upstream: String,
    /// Speak HTTP/2 to the upstream for all requests, not only for gRPC
    #[arg(long, env = "QUOTAGATE_UPSTREAM_HTTP2", value_parser = clap::builder::BoolishValueParser::new())]
    upstream_http2: bool,
    /// A JSON file that retunes the policy's budgets
    #[arg(long, env = "QUOTAGATE_OVERRIDES", value_name = "FILE")]
    overrides: Option<PathBuf>,
    /// The default budget, for requests that no other covers [default: 1200/1m]
    #[arg(long, env = "QUOTAGATE_DEFAULT_LIMIT", value_name = "LIMIT/WINDOW")]
    default_limit: Option<Rate>,
    #[command(flatten)]
    deployment: Deployment,
}

impl Serve {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let _log = crate::logging::start(self.deployment.log_level);
        let files =
            PolicyFiles { policy: self.policy, overrides: self.overrides, default_limit: self.default_limit };
        // Not left to clap, whose error would repeat a password in the URL.
        let upstream = Upstream::new(UpstreamUrl::parse(&self.upstream)?, self.upstream_http2)?;
        crate::server::block_on(async {
            let texts = files.read()?;
            let gateway = Gateway::start(files.parse(&texts)?, upstream, self.deployment).await?;
            let reloading = files.watch(texts, gateway.limiter().clone())?;
            super::print(&gateway.banner())?;
            gateway.run(reloading).await
        })
    }
}
