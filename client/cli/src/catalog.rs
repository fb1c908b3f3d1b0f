//! `lakerun catalog`.

use anyhow::Result;
use lakerun_client::{Client, RegisterTablesRequest};

use crate::print::{self, Printer};

#[derive(clap::Subcommand)]
pub enum CatalogCommand {
    /// Find the tables of a ledger catalog again in its warehouse, after the ledger was lost or restored from a backup
    Register {
        /// Its name in the configuration
        catalog: String,
        /// Say what would be registered
        #[arg(long)]
        dry_run: bool,
    },
}

impl CatalogCommand {
    pub(crate) async fn execute(self, client: &Client, out: Printer) -> Result<()> {
        let Self::Register { catalog, dry_run } = self;
        let reply = client.register_tables(RegisterTablesRequest { catalog, dry_run }).await?;
        print::warn(&reply.warnings);
        let verb = if dry_run { "would register" } else { "registered" };
        out.show(&reply, |reply| match &reply.tables[..] {
            [] => "the ledger has every table already".into(),
            tables => {
                Vec::from_iter(tables.iter().map(|table| format!("{verb} {}", print::printable(table)))).join("\n")
            }
        })
    }
}
