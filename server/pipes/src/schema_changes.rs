//! What a change in a source table's schema does to its target. Every earlier event is committed by now.

use async_trait::async_trait;
use lakerun_base::envelope::{COLUMN, NEW_NAME, OPERATION};
use lakerun_base::error::quoted;
use lakerun_base::{Result, error, fail};
use lakerun_ledger::{Mode, RunOptions, SchemaChanges, TableName};
use lakerun_model::table::State;
use lakerun_runs::DropCheck;
use lakerun_tables::alter::Alteration;

use crate::envelope::{Events, SchemaChange};
use crate::mapper::Mapper;
use crate::sharing::SoleSource;
use crate::target::{Opening, Target};
use crate::writer::Writer;

fn altering(alterations: Vec<Alteration>) -> RunOptions {
    RunOptions { mode: Mode::Append, alterations, ..RunOptions::default() }
}

fn check_allowed(writer: &Writer, what: &str) -> Result<()> {
    if writer.definition.schema_changes == SchemaChanges::Halt {
        fail!(SchemaMismatch, "schema_changes is halt, and the source has {what}");
    }
    Ok(())
}

impl Target {
    /// Makes the table take rows that have new columns or wider types.
    pub async fn grow(&mut self, writer: &Writer, alterations: Vec<Alteration>) -> Result<()> {
        if let Some(layout) = &self.layout {
            let grown = Alteration::apply_all(&alterations, layout.clone())?;
            let changed = grown.fields.iter().filter(|field| !layout.fields.contains(field));
            let names: Vec<_> = changed.map(|field| quoted(&field.name)).collect();
            check_allowed(writer, &format!("the new or wider columns {}", names.join(", ")))?;
        }
        self.alter(writer, alterations).await
    }

    /// A change that the table already has, perhaps from an operator's hand, is passed over under any policy.
    pub(crate) async fn apply(
        &mut self,
        writer: &Writer,
        event: &Events,
        change: SchemaChange,
        mapper: &Mapper,
        may_be_shared: bool,
    ) -> Result<()> {
        use SchemaChange::{AddColumn, CreateTable, DropColumn, DropTable, RenameColumn, Truncate, WidenColumn};
        let what = format!("the change {}", event.needed_text(OPERATION)?);
        let position = Some(event.first());
        let Some(layout) = &self.layout else {
            let opening =
                Opening { columns: mapper.wanted(event)?, partition_by: mapper.rule.partition_by.clone(), keys: None };
            // Otherwise the table will be made from its first rows, which have the change in them.
            if change == CreateTable && !opening.columns.is_empty() {
                check_allowed(writer, &what)?;
                self.change(writer, altering(vec![]), opening, position, None).await?;
            }
            return Ok(());
        };
        let column = || event.needed_text(COLUMN).map(|name| mapper.rule.renamed(name).to_owned());
        let typed = || {
            let name = column()?;
            let wanted = mapper.wanted(event)?;
            let missing = || error!(BadValue, "the event has no column {}, whose type is the new one", quoted(&name));
            wanted.into_iter().find(|field| field.name().eq_ignore_ascii_case(&name)).ok_or_else(missing)
        };
        let alterations = match change {
            CreateTable => mapper.alterations(event, layout)?,
            AddColumn | WidenColumn => vec![Alteration::Widen(typed()?)],
            RenameColumn => {
                let from = column()?;
                let to = mapper.rule.renamed(event.needed_text(NEW_NAME)?).to_owned();
                if from != event.needed_text(COLUMN)? && from != to {
                    fail!(
                        SchemaMismatch,
                        "ColumnMap takes {} from the column that was renamed; update it",
                        quoted(&from)
                    );
                }
                vec![Alteration::Rename { from, to }]
            }
            DropColumn => vec![Alteration::Drop(column()?)],
            Truncate | DropTable => vec![],
        };
        let altered = Alteration::apply_all(&alterations, layout.clone())?;
        if !matches!(change, Truncate | DropTable) && altered.fields == layout.fields {
            return Ok(());
        }
        check_allowed(writer, &what)?;
        let sole = &SoleSource {
            writer,
            source: &event.source,
            target_name: self.name.clone(),
            target_key: self.place.key(),
            committed: self.committed,
            may_be_shared,
            what: &what,
        };
        match change {
            DropTable if !writer.definition.drop_tables => {
                fail!(SchemaMismatch, "the source has dropped its table, and the pipe does not set drop_tables")
            }
            DropTable => self.drop_table(writer, sole).await,
            Truncate => {
                let emptying = RunOptions { mode: Mode::Overwrite, ..Default::default() };
                self.change(writer, emptying, Opening::default(), position, Some(sole)).await
            }
            _ => {
                let condition = matches!(change, RenameColumn | DropColumn).then_some(sole);
                self.change(writer, altering(alterations), Opening::default(), position, condition).await
            }
        }
    }

    async fn drop_table(&mut self, writer: &Writer, sole: &SoleSource<'_>) -> Result<()> {
        let check = AsLastSeen { uuid: self.layout.as_ref().map(|layout| layout.uuid.clone()), sole };
        let purge = writer.runs.lake().must_purge(&self.place);
        writer.runs.drop_checked(&writer.caller, &TableName::Name(self.name.clone()), purge, Some(&check)).await?;
        self.forget_table();
        Ok(())
    }
}

/// A drop is for the table that the connection knew when it came to the event, and for no later state of it.
struct AsLastSeen<'a> {
    uuid: Option<String>,
    sole: &'a SoleSource<'a>,
}

#[async_trait]
impl DropCheck for AsLastSeen<'_> {
    async fn check(&self, table: &dyn State) -> Result<()> {
        let SoleSource { writer, committed, .. } = self.sole;
        writer.fence.check().await?;
        if self.uuid.as_ref() != Some(&table.layout().uuid) || table.sequence(&writer.name).await? != *committed {
            fail!(Conflict, "it has changed since this connection last saw it");
        }
        self.sole.check(table).await
    }
}
