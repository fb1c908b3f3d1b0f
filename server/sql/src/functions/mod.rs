//! Functions of our own, for what Spark has and DataFusion does not.

pub(crate) mod arithmetic;
mod doubles;
pub(crate) mod moments;
pub(crate) mod numbers;
pub(crate) mod rule;
mod text;

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

/// The types that the arguments are converted to, and the result's.
type Typed = Option<(Vec<DataType>, DataType)>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    name: &'static str,
    /// Gives the same answer again for its own argument types.
    typed: fn(&[DataType]) -> Typed,
    run: fn(&[ArrayRef], &DataType) -> Result<ArrayRef>,
}

pub(crate) fn all() -> impl Iterator<Item = Arc<ScalarUDF>> {
    let all = [arithmetic::ALL, moments::ALL, numbers::ALL, text::ALL].concat();
    all.into_iter().map(|function| Arc::new(function.into()))
}

impl Function {
    pub fn call(self, arguments: Vec<Expr>) -> Expr {
        ScalarUDF::from(self).call(arguments)
    }

    fn types(&self, given: &[DataType]) -> Result<(Vec<DataType>, DataType)> {
        let shown = || given.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        (self.typed)(given).ok_or_else(|| plan_datafusion_err!("{} does not take ({})", self.name, shown()))
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        static OWN_RULES: LazyLock<Signature> = LazyLock::new(|| Signature::user_defined(Volatility::Immutable));
        &OWN_RULES
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        Ok(self.types(given)?.0)
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        Ok(self.types(given)?.1)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        (self.run)(&ColumnarValue::values_to_arrays(&call.args)?, call.return_type()).map(ColumnarValue::Array)
    }
}

/// For a function whose arguments always have these types.
fn fixed(given: &[DataType], arguments: &[DataType], result: DataType) -> Typed {
    (given.len() == arguments.len()).then(|| (arguments.to_vec(), result))
}

/// Makes something of each row's pattern, and again only when the pattern changes.
struct Compiled<'a, T> {
    last: Option<(&'a str, T)>,
    compile: fn(&str) -> Result<T>,
}

impl<'a, T> Compiled<'a, T> {
    fn by(compile: fn(&str) -> Result<T>) -> Self {
        Self { last: None, compile }
    }

    fn get(&mut self, pattern: &'a str) -> Result<&T> {
        let kept = self.last.take().filter(|(last, _)| *last == pattern);
        let made = kept.map_or_else(|| (self.compile)(pattern), |(_, made)| Ok(made))?;
        Ok(&self.last.insert((pattern, made)).1)
    }
}
