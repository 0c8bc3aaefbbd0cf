//! Proof that a function would pickle as it did before, checked by identity with no call into Python.
//!
//! `whimbrel._codec.witness` draws up the facts, and says what each kind means.

use pyo3::{
    exceptions::PyValueError,
    intern,
    prelude::*,
    types::{PyDict, PyList, PyString, PyTuple},
};

#[derive(Default)]
pub(super) struct Witness(Vec<Fact>);

struct Fact {
    /// `None` stands for the function in question.
    subject: Option<Py<PyAny>>,
    part: Part,
    expected: Expected,
}

enum Part {
    Itself,
    Attribute(Py<PyString>),
    Item(Py<PyAny>),
}

enum Expected {
    Absent,
    Same(Py<PyAny>),
    Length(usize),
    Contents(Vec<Py<PyAny>>),
    Cells(Vec<Py<PyAny>>),
}

impl Witness {
    /// Reads what `whimbrel._codec.witness` made, which is `None` where nothing can be proved.
    pub(super) fn read(facts: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        if facts.is_none() {
            return Ok(None);
        }
        let facts = facts.try_iter()?.map(|fact| Fact::read(&fact?));
        Ok(Some(Self(facts.collect::<PyResult<_>>()?)))
    }

    pub(super) fn holds(&self, function: &Bound<'_, PyAny>) -> bool {
        self.0.iter().all(|fact| fact.holds(function))
    }
}

impl Fact {
    fn read(fact: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (subject, part, name, kind, value): (_, u8, Bound<PyAny>, u8, Bound<PyAny>) = fact.extract()?;
        let part = match part {
            0 => Part::Itself,
            1 => Part::Attribute(name.cast_into()?.unbind()),
            2 => Part::Item(name.unbind()),
            _ => return Err(PyValueError::new_err("unknown part of a witness")),
        };
        let expected = match kind {
            0 => Expected::Absent,
            1 => Expected::Same(value.unbind()),
            2 => Expected::Length(value.extract()?),
            3 => Expected::Contents(value.extract()?),
            4 => Expected::Cells(value.extract()?),
            _ => return Err(PyValueError::new_err("unknown kind of a witness")),
        };
        Ok(Self { subject, part, expected })
    }

    fn holds(&self, function: &Bound<'_, PyAny>) -> bool {
        let py = function.py();
        let subject = self.subject.as_ref().map_or(function, |subject| subject.bind(py));
        let found = match &self.part {
            Part::Itself => Some(subject.clone()),
            Part::Attribute(name) => subject.getattr(name).ok(),
            Part::Item(key) => subject.cast::<PyDict>().ok().and_then(|dict| dict.get_item(key).ok()?),
        };
        let Some(found) = found else { return matches!(self.expected, Expected::Absent) };
        match &self.expected {
            Expected::Absent => false,
            Expected::Same(object) => found.is(object),
            Expected::Length(len) => found.len().is_ok_and(|found| found == *len),
            Expected::Contents(contents) => has_contents(&found, contents),
            Expected::Cells(contents) => found.cast::<PyTuple>().is_ok_and(|cells| {
                are(cells.iter().map_while(|cell| cell.getattr(intern!(py, "cell_contents")).ok()), contents)
            }),
        }
    }
}

fn has_contents(container: &Bound<'_, PyAny>, contents: &[Py<PyAny>]) -> bool {
    if let Ok(dict) = container.cast::<PyDict>() {
        dict.len() * 2 == contents.len() && are(dict.iter().flat_map(<[_; 2]>::from), contents)
    } else if let Ok(tuple) = container.cast::<PyTuple>() {
        are(tuple.iter(), contents)
    } else if let Ok(list) = container.cast::<PyList>() {
        are(list.iter(), contents)
    } else if let Ok(Some(items)) = container.getattr_opt(intern!(container.py(), "items")) {
        // The namespace of a class.
        let dict = items.call0().and_then(|items| PyDict::from_sequence(&items));
        dict.is_ok_and(|dict| has_contents(&dict, contents))
    } else {
        container.try_iter().is_ok_and(|items| are(items.map_while(Result::ok), contents))
    }
}

fn are<'py>(mut found: impl Iterator<Item = Bound<'py, PyAny>>, expected: &[Py<PyAny>]) -> bool {
    expected.iter().all(|object| found.next().is_some_and(|found| found.is(object))) && found.next().is_none()
}
