//! The types of a statement's parameters and result.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use lakerun_base::Result;
use lakerun_runs::Caller;

use crate::context::Context;
use crate::engine::Engine;
use crate::source::Origin;
use crate::statement::{Description, Statement};
use lakerun_syntax::{Command, Insertion, Relation};

impl Engine {
    /// Plans the statement, and runs nothing. Without bindings, it tries to tell the parameters' types.
    pub async fn describe(self: &Arc<Self>, caller: &Caller, statement: Statement) -> Result<Description> {
        let context = Context::new(self, caller, statement).await?;
        let _slot = self.runs.streams().take_slot(caller)?;
        context.deadline.limit(context.describe()).await
    }
}

impl Context {
    async fn describe(&self) -> Result<Description> {
        let (command, prepared) = match self.parse().await? {
            (Command::Edit(edit), _) => {
                let mut names = Vec::from_iter(edit.parameters);
                names.sort_by_key(|name| name.parse::<u32>().ok());
                let fields: Vec<_> = names.iter().map(|name| Field::new(name, DataType::Null, true)).collect();
                return Ok(Description { schema: None, parameters: Schema::new(fields) });
            }
            (Command::Show(show), _) => {
                return Ok(Description { schema: Some(self.show(&show).await?.schema), parameters: Schema::empty() });
            }
            (_, None) => return Ok(Description { schema: None, parameters: Schema::empty() }),
            (command, Some(prepared)) => (command, prepared),
        };
        let mut names: Vec<_> = prepared.parameters.iter().cloned().collect();
        names.sort_by_key(|name| name.parse::<u32>().ok());
        let mut types = vec![DataType::Null; names.len()];
        let is_unbound = self.statement.bindings.is_empty() && !names.is_empty();
        if is_unbound && let Some(unbound) = self.parse_unbound().await? {
            let query = self.resolve(unbound).await?;
            if let Ok(inferred) = query.parameter_types().await {
                for (name, ty) in names.iter().zip(&mut types) {
                    if let Some((_, field)) = inferred.column_with_name(name) {
                        *ty = field.data_type().clone();
                    }
                }
            }
            if let Command::Insert(insertion) = &command {
                self.type_inserted_values(insertion, &names, &mut types).await;
            }
        }
        let parameters = Schema::new(
            names.iter().zip(&types).map(|(name, ty)| Field::new(name, ty.clone(), true)).collect::<Vec<_>>(),
        );
        if !command.only_reads() {
            return Ok(Description { schema: None, parameters });
        }
        let mut query = self.resolve(prepared.clone()).await?;
        query.fields = self.statement.fields.clone();
        query.explain = command.explain();
        query.parameters = match is_unbound {
            true => names
                .into_iter()
                .zip(&types)
                .map(|(name, ty)| (name, ty.try_into().unwrap_or(ScalarValue::Null)))
                .collect(),
            false => self.bind(&prepared.parameters, self.statement.bindings.first())?,
        };
        Ok(Description { schema: Some(query.schema().await?), parameters })
    }

    /// In `INSERT … VALUES (?, ?)` only the table tells the types. A caller who may not read it learns none.
    async fn type_inserted_values(&self, insertion: &Insertion, names: &[String], types: &mut [DataType]) {
        let Ok(Origin::Stored(table)) = self.find(&Relation::named(insertion.table.clone()), &Default::default()).await
        else {
            return;
        };
        for (index, parameter) in &insertion.bare_parameters {
            let column = match insertion.columns.get(*index) {
                Some(name) => table.fields.iter().find(|field| field.name.eq_ignore_ascii_case(name)),
                None => table.fields.get(*index),
            };
            if let Some((at, column)) = names.iter().position(|name| name == parameter).zip(column) {
                types[at] = column.ty.to_arrow();
            }
        }
    }
}
