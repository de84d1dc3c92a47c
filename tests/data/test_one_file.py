"""Data in one file: who gets which rows if the config does not say, and what can then be erased exactly."""

import json

import numpy as np
import pytest
from data.clinics import experiment_on, patients, write_sites
from results.stewards import SMALL, delete_rows, forget, ids_file, places_of, verified
from support import command, hashes

import mpiunlearn
from mpiunlearn.common.errors import InputError

TABLE = patients("all", 80)
THREE = {"kind": "ring", "clients": 3}


def saved(folder, table=TABLE, **data):
    folder.mkdir(exist_ok=True)
    table.to_csv(folder / "all.csv", index=False)
    return {"path": str(folder / "all.csv"), "label": "disease", "id": "record"} | data


def trained(folder, data, **sections):
    return mpiunlearn.run(SMALL | {"rounds": 1, "data": data} | sections, folder / "run", quiet=True)


def receipts(run):
    return [json.loads(path.read_text()) for path in sorted((run.path / "receipts").glob("*.json"))]


def with_owners(folder, owners):
    x = np.random.default_rng(0).normal(size=(60, 3))
    np.savez(folder / "all.npz", x=x, y=np.arange(60) % 2, record=np.arange(60), client_train=np.repeat(owners, 20))
    return {"path": str(folder / "all.npz"), "id": "record"}


def records_of(experiment, client):
    return {name for rows in experiment.federation.own(client).parts for name in rows.ids}


def test_numbered_patients_must_not_be_in_the_test_set_too(tmp_path):
    patients("west", 20).assign(patient=range(1, 21)).to_csv(tmp_path / "test.csv", index=False)
    north = patients("north").assign(patient=np.arange(40) // 2 + 1)
    data = write_sites(tmp_path, north=north) | {"group": "patient", "test": tmp_path / "test.csv"}
    with pytest.raises(InputError, match=r"shares records.*'1' under data\.group.*leave that column out"):
        experiment_on(data).survey(0)
    patients("west", 20).to_csv(tmp_path / "test.csv", index=False)
    assert sum(experiment_on(data).survey(0).counts.values()) == 40


@pytest.mark.parametrize("owners", [[2, 0, 1], ["c", "a", "b"]])
def test_the_owners_that_a_file_names_are_the_clients(tmp_path, owners):
    data = with_owners(tmp_path, owners)
    experiment = experiment_on(data)
    assert experiment.clients == 3
    assert records_of(experiment, 0) == set(map(str, range(20, 40)))
    with pytest.raises(InputError, match="names 3 owners, but the graph has 4 clients"):
        experiment_on(data, graph={"clients": 4})
    dealt = experiment_on(data | {"partition": {"kind": "iid"}}, graph={"clients": 4})
    assert len({int(name) // 20 for name in records_of(dealt, 0)}) == 3


def test_a_run_keeps_its_owners_when_one_has_left_and_deleted_its_rows(tmp_path):
    data = with_owners(tmp_path, [0, 1, 2])
    forget(trained(tmp_path, data), "--client", "2")
    np.savez(data["path"], **{name: array[:40] for name, array in np.load(data["path"]).items()})
    assert sorted(hashes(trained(tmp_path, data, rounds=2))) == [0, 1]


def test_a_run_that_was_dealt_out_by_default_goes_on_with_its_shards(tmp_path):
    data = with_owners(tmp_path, [0, 1, 2])
    trained(tmp_path, data | {"partition": {"kind": "dirichlet"}}, graph={"clients": 4})
    resumed = trained(tmp_path, data, graph={"clients": 4}, rounds=2)
    assert json.loads((resumed.path / "run.json").read_text())["config"]["data"]["partition"]["kind"] == "dirichlet"
    assert len(hashes(resumed)) == 4


def test_a_record_of_one_table_is_erased_as_if_it_had_never_been_there(tmp_path):
    own = experiment_on(saved(tmp_path), graph=THREE).federation.own(0)
    erased = [own.train.ids[0], own.test.ids[0]]
    odd = TABLE.copy()
    odd.loc[odd.record.isin(erased), ["disease", "dose"]] = "rare", 40.5
    run = trained(tmp_path / "a", saved(tmp_path / "a", odd), graph=THREE)
    forget(run, "--ids", ids_file(run, *erased))
    never = trained(tmp_path / "b", saved(tmp_path / "b", TABLE[~TABLE.record.isin(erased)]), graph=THREE)
    assert [receipt["exact"] for receipt in receipts(run)] == [True]
    assert hashes(mpiunlearn.open_run(run.path)) == hashes(never)
    assert not places_of(run, "squares", "deciles")
    delete_rows(run, "all", *erased)
    assert verified(run, "--with-data") == 1
    forget(run, "--ids", ids_file(run, own.train.ids[1]))


def test_a_group_goes_to_one_client_whoever_else_is_in_the_file(tmp_path):
    visits = TABLE.assign(patient=np.arange(80) // 2)

    def clients_of(table):
        experiment = experiment_on(saved(tmp_path, table, group="patient"), graph=THREE)
        return {name: client for client in range(3) for name in records_of(experiment, client)}

    everyone = clients_of(visits)
    assert (visits.record.map(everyone).groupby(visits.patient).nunique() == 1).all()
    assert clients_of(visits[22:]).items() < everyone.items()


@pytest.mark.parametrize("kind", ["iid", "dirichlet"])
def test_a_record_that_had_a_say_in_the_deal_is_not_erased_exactly(tmp_path, kind):
    data = saved(tmp_path, partition={"kind": kind, "alpha": 5})
    pool = experiment_on(data, graph=THREE).federation.source.dataset
    run = trained(tmp_path, data, graph=THREE)
    assert "is in the test split" in forget(run, "--ids", ids_file(run, pool.test.ids[0]), code=2)
    command("forget", run.path, "--ids", ids_file(run, pool.train.ids[0]))
    (receipt,) = receipts(run)
    assert not receipt["exact"]
    assert f"data.partition.kind is {kind}" in receipt["not_exact"][0]
    command("forget", run.path, "--client", "0")
    requests = mpiunlearn.open_run(run.path).status["requests"]
    assert [(request["exact"], request.get("covered_by")) for request in requests] == [(False, None), (True, None)]
    delete_rows(run, "all", pool.train.ids[0])
    refusal = forget(run, "--ids", ids_file(run, pool.train.ids[1]), code=2)
    assert "has changed" in refusal
    assert "may be deleted" not in refusal


def test_hashing_needs_ids(tmp_path):
    data = saved(tmp_path, TABLE.drop(columns="record"), id=None, partition={"kind": "hashed"})
    with pytest.raises(InputError, match=r"hashed needs data\.id or data\.group"):
        _ = experiment_on(data).description
