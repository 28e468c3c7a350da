//! `quotagate docs`

use super::tuned::Tuned;

#[derive(clap::Args)]
pub(super) struct Docs {
    #[command(flatten)]
    tuned: Tuned,
}

impl Docs {
    pub(super) fn run(self) -> anyhow::Result<()> {
        super::print(&quotagate_insight::docs::page(&self.tuned.load()?))
    }
}
