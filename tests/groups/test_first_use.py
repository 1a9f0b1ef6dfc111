from tests.support import jobs


def test_groups_made_before_world_leave_a_wildcard_receive_alone():
    script = """
        import numpy as np
        from mpi4py import MPI
        import mpicoll

        world, inbox = MPI.COMM_WORLD, np.zeros(1)
        anything = world.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
        backwards = mpicoll.new_group([2, 1, 0], name="solver")
        assert mpicoll.all_gather_single(world.rank, 0, backwards).tolist() == [2, 1, 0]
        part = world.Split(world.rank % 2)
        mesh = mpicoll.init_device_mesh("cpu", (1, -1), comm=part)
        assert mpicoll.all_reduce(1, "sum", mesh) == part.size
        assert not anything.Test()
        world.Send(np.ones(1), world.rank)
        anything.Wait()
    """
    jobs.run_script(script, ranks=3, env={"MPICOLL_TIMEOUT": "60"}).succeeded()
