//! The optional compiled core. `codec/core.py` says what each function does.
//!
//! Each gives exactly what the Python code gives, or else None, and Python then does the work. So
//! nothing is refused here, and no error is worded here.

#![forbid(unsafe_code)]

mod accumulo;
mod amqp;
mod annotation;
mod hashes;
mod json;
mod layout;
mod records;
mod wire;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

type Object<'py> = Bound<'py, PyAny>;
type Bytes<'py> = Bound<'py, PyBytes>;
type Cell<'py> = (Bytes<'py>, Bytes<'py>, Bytes<'py>, Bytes<'py>, i64, Bytes<'py>);
type Outcome<T> = Result<T, Stop>;

/// Why there is no result.
enum Stop {
    Unusual,
    Raised(PyErr),
}

impl From<wire::Unusual> for Stop {
    fn from(_: wire::Unusual) -> Self {
        Self::Unusual
    }
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

fn or_none<T>(outcome: Outcome<T>) -> PyResult<Option<T>> {
    match outcome {
        Ok(result) => Ok(Some(result)),
        Err(Stop::Unusual) => Ok(None),
        Err(Stop::Raised(error)) => Err(error),
    }
}

/// An object of another type is left to Python, as is a timestamp of over 64 bits.
fn usual<'a, 'py, T: FromPyObject<'a, 'py>>(object: &'a Object<'py>) -> wire::Usual<T> {
    object.extract().map_err(|_| wire::Unusual)
}

/// Some of the parts of each cell, by their places. They are borrowed, which is quicker.
fn parts_of<'a, const N: usize>(
    cells: &'a [Bound<PyTuple>],
    places: [usize; N],
) -> wire::Usual<Vec<[&'a [u8]; N]>> {
    let mut found = vec![[&b""[..]; N]; cells.len()];
    for (cell, own) in cells.iter().zip(&mut found) {
        for (part, place) in own.iter_mut().zip(places) {
            let item = cell.get_borrowed_item(place).map_err(|_| wire::Unusual)?;
            *part = item.extract().map_err(|_| wire::Unusual)?;
        }
    }
    Ok(found)
}

/// A NamedTuple. Calling one would run Python code, so this uses `tuple.__new__`.
struct TupleClass {
    class: Py<PyAny>,
    new: Py<PyAny>,
}

impl FromPyObject<'_, '_> for TupleClass {
    type Error = PyErr;

    fn extract(class: Borrowed<PyAny>) -> PyResult<Self> {
        let py = class.py();
        let new = py.get_type::<PyTuple>().getattr(intern!(py, "__new__"))?;
        Ok(Self { class: class.to_owned().unbind(), new: new.unbind() })
    }
}

impl TupleClass {
    fn make<'py>(&self, py: Python<'py>, fields: impl IntoPyObject<'py>) -> PyResult<Object<'py>> {
        self.new.bind(py).call1((self.class.bind(py), fields))
    }
}

#[pymodule]
mod _core {
    use pyo3::prelude::*;
    use pyo3::types::{IntoPyDict, PyDict, PyList, PyTuple};

    use crate::accumulo::{self, Columns};
    use crate::amqp::{Delivery, delivery};
    use crate::records::Message;
    use crate::wire::{Reader, pairs, put_bytes, put_text, put_varint};
    use crate::{Cell, Object, Outcome, TupleClass, hashes, layout, or_none, parts_of, usual};

    /// The places of a cell's qualifier, visibility and value.
    const CONTENT: [usize; 3] = [2, 3, 5];

    #[pymodule_export]
    use crate::{json::Json, records::Preparer};

    #[pymodule_export]
    const SOURCE_DIGEST: Option<&str> = option_env!("SOURCE_DIGEST");

    #[pyfunction]
    fn deliveries(data: &[u8], start: usize, most_frame_bytes: u64) -> (Vec<Delivery<'_>>, usize) {
        let (mut rest, mut found, mut end) =
            (Reader(data.get(start..).unwrap_or_default()), Vec::new(), start);
        while let Ok(own) = delivery(&mut rest, most_frame_bytes) {
            found.push(own);
            end = data.len() - rest.0.len();
        }
        (found, end)
    }

    #[pyfunction]
    fn envelope_of(body: &[u8], most: usize) -> Option<&[u8]> {
        Some(Message::read(body, most).ok()?.envelope)
    }

    #[pyfunction]
    fn assemble(cells: &Object, visibility_key: &str) -> Option<Vec<u8>> {
        let cells: Vec<Bound<PyTuple>> = usual(cells).ok()?;
        let key = parts_of(cells.get(..1)?, [0, 1, 3]).ok()?[0];
        let parts = parts_of(&cells, CONTENT).ok()?;
        let own: Vec<_> = parts.iter().map(|&[qualifier, _, value]| (qualifier, value)).collect();
        let is_one = parts.iter().all(|part| part[1] == key[2]);
        is_one.then(|| layout::assemble(key, &own, visibility_key).ok())?
    }

    #[pyfunction]
    fn digest(cells: &Object) -> Option<[u8; 16]> {
        let cells: Vec<Cell> = usual(cells).ok()?;
        let mut sorted: Vec<_> = cells
            .iter()
            .map(|c| ([&c.0, &c.1, &c.2, &c.3].map(|part| part.as_bytes()), c.4, c.5.as_bytes()))
            .collect();
        sorted.sort_unstable();
        let parts = sorted.iter().flat_map(|&([a, b, c, d], _, value)| [a, b, c, d, value]);
        hashes::digest(&parts.collect::<Vec<_>>()).ok()
    }

    #[pyfunction]
    fn are_packed(cells: Vec<Bound<PyTuple>>, visibility: &[u8], packed: &[u8]) -> bool {
        let mut wanted = Vec::with_capacity(cells.len());
        wanted.extend(pairs(packed).map(|(qualifier, value)| [qualifier, visibility, value]));
        wanted.sort_by_key(|part| part[0]);
        parts_of(&cells, CONTENT).is_ok_and(|stored| stored == wanted)
    }

    #[pyfunction]
    fn unpack<'py>(py: Python<'py>, packed: &[u8]) -> PyResult<Bound<'py, PyDict>> {
        pairs(packed).into_py_dict(py)
    }

    #[pyfunction]
    fn repeated(field: u32, rows: &Object) -> Option<Vec<u8>> {
        let (mut out, mut message) = (Vec::new(), Vec::new());
        for row in usual::<Vec<Bound<PyTuple>>>(rows).ok()? {
            message.clear();
            for (number, text) in (1..).zip(row.iter_borrowed()) {
                put_text(&mut message, number, text.extract().ok()?);
            }
            put_bytes(&mut out, field, &message);
        }
        Some(out)
    }

    #[pyfunction]
    fn mutation(row: &[u8], cells: &Object, deleted: bool, large_value: usize) -> Option<Vec<u8>> {
        let (mut columns, mut out) = (Columns::new(large_value), Vec::new());
        columns.add_cells(cells, deleted).ok()?;
        columns.put_mutation(&mut out, row);
        Some(out)
    }

    #[pyfunction]
    fn conditional_mutation(
        row: &[u8],
        changes: (Object, Object, Object),
        absent: &Object,
        present: &Object,
        number: u64,
        large_value: usize,
    ) -> PyResult<Option<Vec<u8>>> {
        let encode = || -> Outcome<_> {
            let (mut columns, mut out) = (Columns::new(large_value), Vec::new());
            columns.add_groups(&changes.0)?;
            columns.add_cells(&changes.1, false)?;
            columns.add_cells(&changes.2, true)?;
            let (absent, present): (Vec<Cell>, Vec<Cell>) = (usual(absent)?, usual(present)?);
            accumulo::put_conditions(&mut out, &absent, &present);
            out.push(0x1C);
            columns.put_mutation(&mut out, row);
            out.push(0x16);
            put_varint(&mut out, number << 1);
            out.push(0);
            Ok(out)
        };
        or_none(encode())
    }

    #[pyfunction]
    fn read_block<'py>(
        py: Python<'py>,
        data: &[u8],
        cell: TupleClass,
    ) -> PyResult<Option<Bound<'py, PyList>>> {
        or_none(accumulo::read_block(py, Reader(data), &cell))
    }

    #[pyfunction]
    fn read_cells<'py>(
        py: Python<'py>,
        data: &[u8],
        start: usize,
        cell: TupleClass,
    ) -> PyResult<Option<(Bound<'py, PyList>, usize)>> {
        let mut rest = Reader(data.get(start..).unwrap_or_default());
        let cells = or_none(accumulo::read_cells(py, &mut rest, &cell))?;
        Ok(cells.map(|cells| (cells, data.len() - rest.0.len())))
    }
}
